"""Times a layer of experts on the CPU in fp32: the grouped kernel, a loop over QuantLinear, and transformers 5's own.

The default shape is Qwen3-30B-A3B's.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from awq.cli.arguments import at_least
from awq.formats.plain import QuantizedWeight
from awq.modules.experts import QuantExperts
from awq.modules.quant_linear import QuantLinear
from awq.ops import moe
from awq.ops.diagnose import cpu_name

GROUP_SIZE = 128

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--shape", type=at_least(1), nargs=4, default=[128, 8, 2048, 768], help="experts, top k, hidden, intermediate")
    add("--tokens", type=at_least(1), nargs="+", default=[1, 16, 256], help="in each call")
    add("--repeats", type=at_least(1), default=5, help="timings of each case, after one to warm up")
    args = parser.parse_args()
    count, top_k, hidden, intermediate = args.shape
    providers = build(count, hidden, intermediate)
    sys.stdout.write(f"{cpu_name()}, {torch.get_num_threads()} threads; medians of {args.repeats}\n")
    for tokens in args.tokens:
        times: dict[str, list[float]] = {name: [] for name in providers}
        for _ in range(1 + args.repeats):  # in turns, and with other experts each time, so that none is in cache
            x = torch.randn(tokens, hidden)
            indices, weights = moe.route(x, torch.randn(count, hidden) * hidden**-0.5, top_k)
            results = []
            for name, experts in providers.items():
                start = time.perf_counter()
                results.append(experts(x, indices.long(), weights))
                times[name].append(time.perf_counter() - start)
                torch.testing.assert_close(results[-1], results[0], rtol=1e-3, atol=1e-3)
        medians = (f"{name} {statistics.median(seconds[1:]) * 1e3:.2f} ms" for name, seconds in times.items())
        sys.stdout.write(f"{tokens} tokens: {', '.join(medians)}\n")


def build(count: int, hidden: int, intermediate: int) -> dict[str, Experts]:
    """All experts hold the same values, each in its own memory."""
    gate, up = (QuantizedWeight.random(intermediate, hidden, GROUP_SIZE, seed=seed) for seed in (0, 1))
    down = QuantizedWeight.random(hidden, intermediate, GROUP_SIZE)
    template = [QuantLinear(weight) for weight in (gate, up, down)]
    layers = [copy.deepcopy(template) for _ in range(count)]

    def loop(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for expert in indices.unique().tolist():
            (gate, up, down), (tokens, choices) = layers[expert], torch.where(indices == expert)
            inputs = x[tokens]
            y.index_add_(0, tokens, down(functional.silu(gate(inputs)) * up(inputs)) * weights[tokens, choices, None])
        return y

    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=count)
    config._experts_implementation = "grouped_mm"  # what a loaded model has
    dense = Qwen3MoeExperts(config)
    dense.gate_up_proj.copy_(torch.cat([gate.dequantize(), up.dequantize()]))
    dense.down_proj.copy_(down.dequantize())
    return {"awq": QuantExperts([(gate, up, down)] * count, count), "loop": loop, "transformers": dense}


if __name__ == "__main__":
    with torch.no_grad():
        main()
