"""Seeded experts with biases, gpt-oss's gate or none, and their definition, which shares no code with the op."""

from dataclasses import replace

from support.experts import assert_each_token_close, random_experts, random_routing
from support.matmuls import normal
from torch.nn import functional

from awq.ops import moe

DEFINITIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "clamped_swiglu": lambda gate, up: (low := gate.clamp(max=7)) * (1.702 * low).sigmoid() * (up.clamp(-7, 7) + 1),
    "relu2": lambda up: up.relu().square(),
}
KINDS = [("silu", True), ("clamped_swiglu", True), ("clamped_swiglu", False), ("relu2", True), ("relu2", False)]


class Mixture:
    """Its sums and biases are large enough to pass the clamps often, on both sides."""

    def __init__(self, activation, has_biases, count, hidden, intermediate, group=32, device="cpu"):
        self.activation, self.count, self.hidden, self.device = activation, count, hidden, device
        self.experts = [
            (*(replace(weight, scales=weight.scales * 4) for weight in firsts[activation == "relu2" :]), down)
            for *firsts, down in random_experts(count, hidden, intermediate, group, device)
        ]
        self.biases = None
        if has_biases:  # every dtype holds these exactly
            layers = enumerate(self.experts[0])
            self.biases = [(8 * normal(count, w.out_features, device=device, seed=s)).round() / 2 for s, w in layers]
        self.stack = moe.pack(self.experts, count, self.biases)

    def inputs(self, tokens, top_k, dtype):
        x = normal(tokens, self.hidden, dtype=dtype, device=self.device, seed=tokens)
        return x, *random_routing(tokens, self.count, top_k, self.device, tokens)

    def expected(self, x, indices, weights):
        y = 0
        for index, expert in enumerate(self.experts):
            biases = [None] * len(expert) if self.biases is None else [bias[index] for bias in self.biases]
            *firsts, down = ((weight.dequantize(), bias) for weight, bias in zip(expert, biases, strict=True))
            hidden = DEFINITIONS[self.activation](*(functional.linear(x.float(), *layer) for layer in firsts))
            y = y + functional.linear(hidden, *down) * (weights.float() * (indices == index)).sum(1, keepdim=True)
        return y

    def check(self, tokens, top_k, dtype):
        x, indices, weights = self.inputs(tokens, top_k, dtype)
        indices[0, -1] = self.count  # which names no expert, and so adds no bias either
        y = moe.experts(x, indices, weights, self.stack, self.activation)
        assert_each_token_close(y, self.expected(x, indices, weights), dtype)
