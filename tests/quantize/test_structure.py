from types import SimpleNamespace

import pytest
import torch
from support.architectures import build
from support.scaling import structures
from support.tiny import tiny_model, token_ids
from torch import nn

from awq.errors import InputError
from awq.hf.tree import working_copy
from awq.quantize.trace.chain import BlockChain


def stages_of(model, skipped=()):
    return [(block, structure.stages) for block, structure in structures(model, skipped)]


def test_llama_has_four_stages_with_their_folds_and_residuals(device):
    _, stages = stages_of(tiny_model().to(device))[0]
    assert [(stage.layers, stage.fold.source, stage.residual) for stage in stages] == [
        (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "input_layernorm", None),
        (("self_attn.o_proj",), "self_attn.v_proj", "input_layernorm"),
        (("mlp.gate_proj", "mlp.up_proj"), "post_attention_layernorm", None),
        (("mlp.down_proj",), "mlp.up_proj", "post_attention_layernorm"),
    ]


def test_a_mixture_shares_one_fold_with_its_router_and_its_shared_expert(device):
    _, structure = structures(build("qwen2_moe").to(device))[0]
    (experts,), shared = structure.experts, structure.stages[2]
    assert (experts.module, experts.count, experts.fold.source) == ("mlp.experts", 8, "post_attention_layernorm")
    assert shared.layers == ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj") and shared.fold is experts.fold
    assert sorted(experts.readers) == ["mlp.gate", "mlp.shared_expert_gate"]


def test_a_clamp_that_only_loud_values_reach_stops_a_fold():
    assert stages_of(build("olmo"))[0][1][1].fold.source == "self_attn.v_proj"
    assert stages_of(build("olmo", clip_qkv=30.0))[0][1][1].fold is None


@pytest.mark.parametrize(("kv_heads", "sources"), [(4, [0, 1, 2, 3]), (2, [0, 0, 1, 1]), (1, [0, 0, 0, 0])])
def test_each_query_head_folds_into_its_value_head(kv_heads, sources):
    _, stages = stages_of(tiny_model("qwen2", num_key_value_heads=kv_heads))[0]
    assert stages[1].fold.source == "self_attn.v_proj"
    assert stages[1].fold.channels.tolist() == [16 * head + channel for head in sources for channel in range(16)]


@pytest.mark.parametrize(("architecture", "offset"), [("llama", 0), ("gemma", 1)])
@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_a_norm_that_adds_one_is_recognised(architecture, offset, weight):
    model = tiny_model(architecture)
    nn.init.constant_(model.model.layers[0].input_layernorm.weight, weight + 1 - offset)
    assert stages_of(model)[0][1][0].fold.offset == offset


def test_a_fold_that_a_skipped_layer_would_see_is_dropped():
    _, stages = stages_of(tiny_model(), skipped=["self_attn.v_proj"])[0]
    assert [stage.fold is not None for stage in stages] == [False, False, True, True]


def test_replaying_the_blocks_gives_the_models_hidden_states():
    """Each block gets its own mask: here only the second has a sliding window."""
    model = tiny_model("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    chain, input_ids = BlockChain(model), token_ids(2, 24)
    hidden, calls = chain.record(input_ids)
    for block, call in zip(chain.blocks.values(), calls, strict=True):
        hidden = call(block, hidden)
    expected = torch.cat([model.model(row[None]).last_hidden_state for row in input_ids])
    torch.testing.assert_close(model.model.norm(hidden), expected)


class FutureBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, hidden_states, gain, *, novelty):
        return hidden_states + self.layer(self.norm(hidden_states)) * gain + novelty["shift"], "extra"


class FutureModel(nn.Module):
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        self.config, self.between = tiny_model().config, between
        self.embedding, self.tower = nn.Embedding(264, 64), nn.ModuleList([FutureBlock(), FutureBlock()])

    def can_generate(self):
        return True

    def get_input_embeddings(self):
        return self.embedding

    def forward(self, input_ids, **settings):
        hidden = self.embedding(input_ids)
        for block in self.tower:
            hidden, _ = block(hidden_states=self.between(hidden), gain=2.0, novelty={"shift": torch.ones(64)})
        return SimpleNamespace(logits=hidden)


def test_blocks_may_take_and_return_anything():
    assert [[stage.fold.source for stage in stages] for _, stages in stages_of(FutureModel())] == [["norm"], ["norm"]]


def test_work_between_the_blocks_is_refused():
    with pytest.raises(InputError, match="plain chain"):
        BlockChain(FutureModel(between=torch.tanh))


def test_a_model_that_changes_its_weights_is_refused():
    with pytest.raises(InputError, match="changes its own weights"):
        BlockChain(tiny_model("rwkv"))


def test_a_norm_that_two_blocks_share_takes_no_scales():
    model = tiny_model()
    model.model.layers[1].input_layernorm = model.model.layers[0].input_layernorm
    assert [stages[0].fold for _, stages in stages_of(model)] == [None, None]


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize(
    ("kind", "use", "reason"),
    [
        (nn.Linear, lambda layer, x: x, "no token reaches it"),
        (nn.Linear, lambda layer, x: layer(layer(x)), "it doesn't see each token once"),
        (nn.Linear, lambda layer, x: x + layer(x[:, :1]), "it doesn't see each token once"),
        (nn.Linear, lambda layer, x: x @ layer.weight, "the model reads its weight directly"),
        (Negated, lambda layer, x: layer(x), "it does more than a linear layer"),
    ],
)
def test_a_layer_that_a_quantized_one_cannot_replace_is_left_whole(kind, use, reason):
    model = tiny_model(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.odd = kind(64, 64)
    mlp.register_forward_hook(lambda mlp, args, output: use(mlp.odd, output))
    _, structure = structures(model)[0]
    assert structure.refused == {"mlp.odd": reason} and len(structure.stages) == 4


def test_a_working_copy_keeps_ties_and_buffer_types(device):
    model = tiny_model(tie_word_embeddings=True)
    copy = working_copy(model, torch.device(device), torch.bfloat16)
    assert copy.lm_head.weight is copy.model.embed_tokens.weight
    assert (copy.dtype, copy.model.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)
    assert {tensor.device.type for tensor in (*copy.parameters(), *copy.buffers())} == {device}
    assert (model.dtype, model.device.type) == (torch.float32, "cpu")
