import pytest
import torch
from support.architectures import build
from support.checkpoints import logits, relative_error
from support.runs import divergence
from support.solving import assert_same_weights, matrices, rounded_to_nearest, solve
from support.tiny import token_ids
from torch.nn import functional as F

from awq.errors import InputError
from awq.hf.experts import find_experts, parked_copy
from awq.quantize.solve.problem import pose
from awq.quantize.trace.chain import BlockChain


def mixture(architecture="qwen3_moe", **settings):
    sparse = {"first_k_dense_replace": 0} if architecture == "deepseek_v3" else {}
    return build(architecture, num_hidden_layers=1, **sparse, **settings)


def inputs_of_experts(model, input_ids):
    block, seen = model.model.layers[0], []
    with block.post_attention_layernorm.register_forward_hook(lambda module, args, output: seen.append(output)):
        logits(model, input_ids)
    return seen[0].flatten(0, 1)


@pytest.mark.parametrize(
    ("architecture", "effort"),
    [("mixtral", "default"), ("qwen2_moe", "default"), ("qwen2_moe", "fast"), ("deepseek_v3", "best")],
)
def test_each_mixture_loses_less_than_by_rounding_to_nearest(architecture, effort, device):
    model, unseen = mixture(architecture), token_ids(2, 20, seed=1)
    result = solve(model, device, effort, token_ids(32, 32).split(8), [unseen])
    assert result.blocks[0].weights.keys() == matrices(model.model.layers[0]).keys()
    assert divergence(result.model, model) < 0.8 * divergence(rounded_to_nearest(model), model)
    if device == "cpu":  # under TF32, a token near a tie may go to another expert
        for each, stream in ((model, result.batches[-1].original), (result.model, result.batches[-1].quantized)):
            hidden, (call,) = BlockChain(each).record(unseen)
            with torch.no_grad():
                assert relative_error(stream, call(each.model.layers[0], hidden)) < 1e-5


@pytest.mark.parametrize("architecture", ["qwen2_moe", "deepseek_v3"])
def test_routers_stay_whole_and_give_the_same_logits_after_scaling(architecture):
    model = mixture(architecture).bfloat16()
    (solved,), block = solve(model, effort="fast").blocks, model.model.layers[0]
    routers = [name for name, _ in block.named_parameters() if name.endswith("gate.weight")]
    norm = "post_attention_layernorm.weight"
    assert relative_error(solved.parameters[norm], block.get_parameter(norm).detach()) > 0.1
    for name in routers:
        assert solved.parameters[name].dtype == torch.bfloat16
        before = block.get_parameter(name).detach().float() * block.get_parameter(norm).detach()
        torch.testing.assert_close(
            solved.parameters[name].float() * solved.parameters[norm], before, rtol=2**-8, atol=0
        )
    assert len(routers) == (2 if architecture == "qwen2_moe" else 1)


def test_experts_that_few_tokens_reach_are_named_and_no_worse_than_the_nearest(device):
    model, samples = mixture(num_experts=128, num_experts_per_tok=1), token_ids(8, 32)
    result = solve(model, device, samples=[samples])
    block, quantized = model.model.layers[0], result.model.model.layers[0]
    chosen = F.linear(inputs_of_experts(result.model, samples), quantized.mlp.gate.weight).argmax(1)
    counts = {f"mlp.experts.{e}": count for e, count in enumerate(chosen.bincount(minlength=128).tolist())}
    thin = result.blocks[0].thin_experts
    assert thin.keys() == {name for name, count in counts.items() if count < 64} and 0 in thin.values()
    assert sum(abs(count - counts[name]) for name, count in thin.items()) <= (0 if device == "cpu" else 4)

    (group,), unseen = find_experts(block), token_ids(8, 32, seed=1)
    x = inputs_of_experts(model, unseen)
    scales = block.post_attention_layernorm.weight / quantized.post_attention_layernorm.weight
    versions = [(block, x), (quantized, x / scales.detach()), (rounded_to_nearest(model).model.layers[0], x)]
    outputs = [
        [expert(inputs) for expert in parked_copy(each, [group], "cpu").mlp.experts] for each, inputs in versions
    ]
    for exact, ours, plain in zip(*outputs, strict=True):
        assert relative_error(ours, exact) < relative_error(plain, exact)


def test_experts_are_solved_a_bounded_number_at_a_time(device, monkeypatch):
    model, sizes = mixture(), []
    whole = solve(model, device).model
    assert_same_weights(solve(model, device).model, whole)
    monkeypatch.setattr("awq.quantize.solve.experts.CHUNK_VALUES", 3 * (64 + 64) ** 2)
    monkeypatch.setattr("awq.quantize.solve.experts.TOKENS_AT_ONCE", 100)
    monkeypatch.setattr("awq.quantize.solve.experts.pose", lambda *args: (sizes.append(len(args[0])), pose(*args))[1])
    assert divergence(solve(model, device).model, model) == pytest.approx(divergence(whole, model), rel=0.25)
    assert sizes[-6:] == [3, 3, 3, 3, 2, 2]


@pytest.mark.gpu
def test_experts_give_the_same_with_the_streams_on_the_host(monkeypatch):
    expected = solve(mixture("qwen2_moe"), "cuda").model
    monkeypatch.setattr("awq.quantize.solve.streams.STREAM_SHARE", 0)
    assert_same_weights(solve(mixture("qwen2_moe"), "cuda").model, expected)


@pytest.mark.parametrize(("part", "factor"), [(0, torch.nan), (1, 1e9), (2, torch.inf)])
def test_nan_and_overflow_name_the_expert(part, factor):
    def spoil(block):
        find_experts(block)[0].weights(block, 5)[part][0] *= factor

    with pytest.raises(InputError, match=rf"0\.mlp\.experts\.5\.{('gate', 'up', 'down')[part]}_proj\. Its weights"):
        solve(mixture(), effort="fast", edit=spoil)
