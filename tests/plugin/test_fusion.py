"""The pass takes what awq's ops compute, and nothing that only looks like it."""

import pytest
import torch
from support.matmuls import normal
from torch.nn import functional

from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16

FEATURES = 64
GATES = {
    "silu": (lambda y: functional.silu(y[..., :FEATURES]) * y[..., FEATURES:], True),
    "gelu": (lambda y: functional.gelu(y[..., :FEATURES], approximate="tanh") * y[..., FEATURES:], True),
    "exact gelu": (lambda y: functional.gelu(y[..., :FEATURES]) * y[..., FEATURES:], False),
    "swapped halves": (lambda y: functional.silu(y[..., FEATURES:]) * y[..., :FEATURES], False),
    "a second reader": (lambda y: functional.silu(y[..., :FEATURES]) * y[..., FEATURES:] + y[..., ::2], False),
}


@pytest.mark.parametrize("name", GATES)
def test_only_a_true_gate_is_fused(name, device):
    pytest.importorskip("vllm", reason="needs vLLM: run scripts/vllm_tests.py")
    from awq.vllm.fusion import NeighboursPass

    (gate, is_fused), targets = GATES[name], set()
    weight = w4a16.pack(QuantizedWeight.random(2 * FEATURES, 128, 128, device))

    def watched(graph):
        NeighboursPass()(graph)
        targets.update(node.target for node in graph.nodes)

    def block(x):
        return gate(w4a16.linear(x, weight))

    torch.compiler.reset()
    compiled = torch.compile(block, dynamic=True, options={"post_grad_custom_post_pass": watched})
    for tokens in (3, 40):
        x = normal(tokens, 128, dtype=torch.float16, device=device)
        torch.testing.assert_close(compiled(x), block(x), rtol=5e-3, atol=5e-3)
    assert (torch.ops.awq.gated_linear.default in targets) == is_fused
