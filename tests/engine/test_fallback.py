"""Nothing is silently ignored: the engine follows a change, or hands the call to transformers and says so once."""

import pytest
import torch
from support.engines import (
    assert_greedy,
    left_padded,
    mixture_model,
    prompts_of,
    runner_of,
    small_model,
    sparse_blocks,
    to_nearest,
)
from support.tiny import save_tiny
from torch import nn

from awq import AutoAWQForCausalLM
from awq.engine.mirror.generate import MirroredEngine
from awq.modules.experts import QuantExperts

PROMPTS = prompts_of(7, 4)


def generate(generator, device="cpu", **settings):
    return generator.generate(**{**left_padded(PROMPTS, device), "max_new_tokens": 5, **settings})


def check_falls_back(engine, said, reason, **settings):
    expected = generate(engine.model, **settings)
    for _ in range(2):
        found = generate(engine, **settings)
        assert torch.equal(getattr(found, "sequences", found), getattr(expected, "sequences", expected))
    assert len(said()) == 1
    assert reason in said()[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"no_repeat_ngram_size": 1},
        {"sequence_bias": [[[5, 6], 3.0]]},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"return_dict_in_generate": True},
        {"forced_eos_token_id": 9},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_arguments(said, settings):
    check_falls_back(MirroredEngine(small_model("cpu")), said, next(iter(settings)), **settings)


def test_a_setting_in_the_generation_config(said):
    model = small_model("cpu")
    model.generation_config.no_repeat_ngram_size = 1
    check_falls_back(MirroredEngine(model), said, "no_repeat_ngram_size")


def test_padding_on_the_right(said):
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    check_falls_back(MirroredEngine(small_model("cpu")), said, "pad left", attention_mask=mask)


def test_a_misspelt_argument_gets_transformers_error():
    with pytest.raises(ValueError, match="temprature"):
        generate(MirroredEngine(small_model("cpu")), temprature=0.5)


def test_another_family(said):
    check_falls_back(MirroredEngine(small_model("cpu", "starcoder2")), said, "starcoder2")


class Adapter(nn.Module):
    def __init__(self, base, change=lambda outputs: outputs * -3):
        super().__init__()
        self.base, self.change = base, change

    def forward(self, *inputs):
        return self.change(self.base(*inputs))


def wrap(model, _):
    model.model.layers[1].mlp.down_proj = Adapter(model.model.layers[1].mlp.down_proj).eval()


CHANGES = {
    "mlp has a hook": lambda model, _: model.model.layers[0].mlp.register_forward_hook(lambda *call: -call[2]),
    "norm has a hook": lambda model, _: model.model.norm.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "replaced forward": lambda model, _: setattr(model.model.norm, "forward", torch.neg),
    "or a replaced": lambda model, patch: patch.setattr(type(model.model.norm), "forward", lambda _, x: -x),
    "all modules": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, lambda *_: None),
    "down_proj, a Adapter": wrap,
    "a Identity": lambda model, _: setattr(model.model.layers[0], "input_layernorm", nn.Identity().eval()),
    "a Tanh": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh().eval()),
    "training": lambda model, _: model.train(),
    "float64": lambda model, _: model.double(),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_that_the_engine_cannot_follow(said, monkeypatch, reason):
    engine = MirroredEngine(small_model("cpu"))
    generate(engine)
    CHANGES[reason](engine.model, monkeypatch)
    check_falls_back(engine, said, reason)


def test_the_engine_returns_when_a_hook_goes(said):
    engine = MirroredEngine(small_model("cpu"))
    with engine.model.lm_head.register_forward_hook(lambda *_: None):
        generate(engine)
    engine.model(torch.tensor(PROMPTS[:1]), output_hidden_states=True)  # transformers' own hooks don't count
    assert_greedy(engine.model, PROMPTS, generate(engine), 5)
    assert runner_of(engine) is not None
    assert len(said()) == 1


def test_a_call_from_a_streamer_does_not_disturb_the_outer_one(said):
    engine = MirroredEngine(small_model("cpu"))

    class Nested:
        def put(self, _):
            engine.generate(torch.tensor([[9, 8, 7]]), max_new_tokens=2)

        def end(self):
            pass

    assert_greedy(engine.model, PROMPTS, generate(engine, streamer=Nested()), 5)
    assert "within another call" in said()[0]


def test_changes_that_the_engine_follows(device, said):
    settings = {"sliding_window": 100, "vocab_size": 512}
    engine = MirroredEngine(model := small_model(device, "mistral", **settings))
    block = model.model.layers[0]
    torch.manual_seed(0)
    other = to_nearest(nn.Linear(64, 64, bias=False).requires_grad_(False).apply(lambda m: m.weight.mul_(9)), 32)
    changes = [
        lambda: block.input_layernorm.weight.data.neg_(),
        lambda: model.lm_head.weight.neg_(),
        lambda: model.lm_head.weight.data.copy_(model.lm_head.weight.roll(1, 1)),
        lambda: setattr(model.config, "sliding_window", 2),
        lambda: block.self_attn.v_proj.load_state_dict(other.state_dict()),
        lambda: setattr(block, "mlp", model.model.layers[1].mlp),
    ]
    before = generate(engine, device)
    for change in changes:
        change()
        after = generate(engine, device)
        assert not torch.equal(after, before)
        assert_greedy(model, PROMPTS, before := after, 5)
    model.to("cpu", torch.bfloat16)
    assert_greedy(model, PROMPTS, generate(engine), 5)
    assert said() == []


@pytest.mark.parametrize("reason", ["experts has a hook", "gate, a Adapter", "can't run as one op", "several devices"])
def test_a_mixture_that_the_engine_cannot_follow(said, reason):
    model = small_model("cpu", "qwen3_moe")
    block = model.model.layers[1].mlp
    if "hook" in reason:
        block.experts.register_forward_hook(lambda *call: -call[2])
    elif "Adapter" in reason:
        block.gate = Adapter(block.gate, lambda outputs: outputs).eval()
    elif "one op" in reason:
        block.experts = Adapter(block.experts).eval()
    else:  # as when a block's weights stay on the disk until a hook fetches them
        block.register_buffer("elsewhere", torch.empty(1, device="meta"))
    check_falls_back(MirroredEngine(model), said, reason)


def test_deepseek_runs_in_transformers_loop(said):
    check_falls_back(MirroredEngine(small_model("cpu", "deepseek_v3")), said, "deepseek_v3")


def test_changes_to_a_mixture_that_the_engine_follows(device, said):
    engine = MirroredEngine(model := small_model(device, "qwen3_moe"))
    first, second = sparse_blocks(model)
    changes = [
        lambda: [block.gate.weight.data.neg_() for block in (first, second)],
        lambda: [setattr(owner, "top_k", 1) for owner in (first, first.gate)],
        lambda: first.experts.load_state_dict(second.experts.state_dict()),
    ]
    before = generate(engine, device)
    for change in changes:
        change()
        after = generate(engine, device)
        assert not torch.equal(after, before)
        assert_greedy(model, PROMPTS, before := after, 5)
    assert said() == []


@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral"])
def test_a_16_bit_checkpoint_runs_from_the_disk(tmp_path, said, model_type):
    source = save_tiny(tmp_path / "source", mixture_model(model_type, num_hidden_layers=1).bfloat16())
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(quant_config={"q_group_size": 32}, calib_data=prompts_of(*[16] * 4), max_calib_seq_len=16)
    model.save_quantized(tmp_path / "out")
    loaded = AutoAWQForCausalLM.from_quantized(tmp_path / "out", device_map="cpu", dtype=torch.float32)
    assert loaded.model.get_input_embeddings().weight.dtype is torch.bfloat16
    assert all(type(block.experts) is QuantExperts for block in sparse_blocks(loaded.model))
    assert_greedy(loaded.model, PROMPTS, generate(loaded, eos_token_id=None), 5)
    assert said() == []


def test_from_quantized_fuses_and_forward_stays_transformers(quantized, said):
    load = AutoAWQForCausalLM.from_quantized
    fused, plain = load(quantized, device_map="cpu"), load(quantized, device_map="cpu", fuse_layers=False)
    ids = torch.tensor(PROMPTS[:1])
    for settings in ({"labels": ids}, {"use_cache": False}):
        assert torch.equal(fused(ids, **settings)[0], plain(ids, **settings)[0])
    assert torch.equal(generate(fused), generate(plain))
    assert runner_of(fused._engine) is not None
    assert plain._engine is None
    saved, expected = fused.state_dict(), plain.state_dict()
    assert saved.keys() == expected.keys()
    assert all(torch.equal(saved[key], expected[key]) for key in saved)

    fused.to(torch.bfloat16)
    assert runner_of(fused._engine) is None
    fused.model = small_model("cpu", "qwen3")
    assert_greedy(fused.model, PROMPTS, generate(fused), 5)
    assert said() == []


@pytest.mark.gpu
@pytest.mark.parametrize(("settings", "reason"), [({"dtype": torch.float32}, "float32"), ({"head_dim": 16}, "not 16")])
def test_what_the_gpus_kernels_do_not_take(said, settings, reason):
    check_falls_back(MirroredEngine(small_model("cuda", **settings)), said, reason, device="cuda")
