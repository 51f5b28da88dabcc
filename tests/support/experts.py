"""Seeded mixtures of experts, and what their result must satisfy."""

from dataclasses import replace

import torch
from support.matmuls import normal

from awq.formats.plain import QuantizedWeight
from awq.ops import moe
from awq.ops.moe import reference

PER_CHANNEL = 0


def random_experts(count, hidden, intermediate, group=32, device="cpu", bits=4):
    """Scaled so that inputs near 1 give outputs near 1, and the activation is far from linear."""

    def weight(outputs, inputs, seed):
        random = QuantizedWeight.random(outputs, inputs, group or inputs, device, seed, bits)
        return replace(random, scales=random.scales * (50 * inputs**-0.5))

    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    return [tuple(weight(*shape, 3 * index + part) for part, shape in enumerate(shapes)) for index in range(count)]


def dense_stack(experts, dtype=torch.float32):
    gate_up = torch.stack([torch.cat([gate.dequantize(dtype), up.dequantize(dtype)]) for gate, up, _ in experts])
    return gate_up, torch.stack([down.dequantize(dtype) for _, _, down in experts])


def random_routing(tokens, count, top_k, device="cpu", seed=0):
    """Uneven: the first experts get many tokens, and the last get few or none."""
    scores = normal(tokens, count, device=device, seed=seed) - torch.linspace(0, 3, count, device=device)
    return scores.topk(top_k).indices.int(), normal(tokens, top_k, device=device, seed=seed + 1).sigmoid()


def expected_outputs(x, indices, weights, dense, activation="silu"):
    gate_up, down = (stack.float() for stack in dense)
    return reference.mixture(x.float(), indices, weights, len(down), lambda e: (gate_up[e], down[e]), activation)


def assert_each_token_close(y, expected, dtype):
    """Token by token, or one that went astray would be lost among thousands. Zeros must be exact."""
    assert (y.dtype, y.shape, y.device) == (dtype, expected.shape, expected.device)
    error, size = (y - expected).norm(dim=1), expected.norm(dim=1)
    assert error.norm() <= reference.TOLERANCE[dtype] * size.norm()
    wrong = ~(error <= 3 * reference.TOLERANCE[dtype] * size)
    assert not wrong.any(), f"tokens {wrong.nonzero().flatten().tolist()[:20]} of {len(y)}"


class Layer:
    def __init__(self, count, hidden, intermediate, group=32, device="cpu", bits=4):
        experts = random_experts(count, hidden, intermediate, group, device, bits)
        self.stack, self.dense = moe.pack(experts, count), dense_stack(experts)
        self.count, self.hidden, self.device = count, hidden, device

    def inputs(self, tokens, top_k, dtype, seed=0):
        x = normal(tokens, self.hidden, dtype=dtype, device=self.device, seed=seed + 2)
        return x, *random_routing(tokens, self.count, top_k, self.device, seed)

    def check(self, x, indices, weights, activation="silu"):
        y = moe.experts(x, indices, weights, self.stack, activation)
        assert_each_token_close(y, expected_outputs(x, indices, weights, self.dense, activation), x.dtype)
        return y


def check_route(tokens, hidden, count, top_k, normalize, dtype, device="cpu"):
    """Small multiples of 1/4: every order of summing is exact, and many logits tie."""
    x = normal(tokens, hidden, device=device, seed=tokens).round().to(dtype)
    router = (normal(count, hidden, device=device, seed=count) * 8 * hidden**-0.5).round().to(dtype) / 4
    (indices, weights), expected = (route(x, router, top_k, normalize) for route in (moe.route, reference.route))
    assert indices.dtype is torch.int32
    assert torch.equal(indices, expected[0]), (tokens, hidden, count, top_k, dtype)
    torch.testing.assert_close(weights, expected[1], rtol=2e-5, atol=1e-7)
