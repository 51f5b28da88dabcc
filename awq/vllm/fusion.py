"""A pass over vLLM's compiled graph, which gives awq the norms and gates beside its matmuls.

On Hopper a matmul reads its first weights while the kernel ahead of it runs, but only if that kernel lets it start.
Inductor's don't, which costs each matmul of a decode step about five microseconds.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._inductor import pattern_matcher
from torch.nn import functional
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform

from awq.ops import w4a16
from awq.ops.activation import gated_activation
from awq.ops.cuda_support import MAX_NORM_FEATURES, VECTOR_VALUES
from awq.ops.dispatch import declare
from awq.ops.norm import sum_and_rms_norm
from awq.ops.w4a16 import fused
from awq.ops.w4a16.weight import schema, unflatten

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}

logger = init_logger("vllm.awq")


def install_pass() -> None:
    """Offers the pass to the model that is being built. A user's own pass keeps its place."""
    settings = get_current_vllm_config().compilation_config.inductor_compile_config
    settings.setdefault(current_platform.pass_key, NeighboursPass())


class NeighboursPass(InductorPass):
    """vLLM runs it after its own fusions, so a norm that has joined an all-reduce stays there."""

    def __call__(self, graph: fx.Graph) -> None:
        matmuls = graph.find_nodes(op="call_function", target=_LINEAR)
        for matmul in matmuls:
            _take_norm(matmul.args[0])
        for dtype in {matmul.meta["val"].dtype for matmul in matmuls}:
            _gate_patterns(dtype).apply(graph)
        for gate in graph.find_nodes(op="call_function", target=_GATE):
            matmul, kind = cast(tuple[fx.Node, str], gate.args)
            _retarget(gate, _GATED_LINEAR, kind, *matmul.args)
            graph.erase_node(matmul)
            logger.info_once("awq fuses the gates into its matmuls.")

    def uuid(self) -> str:
        return str(self.hash_source(inspect.getsource(sys.modules[__name__])))


def _take_norm(x: Any) -> None:
    """Takes the norm of a sum, if that is where a matmul's input comes from."""
    norm: Any = x.args[0] if x.target is operator.getitem else None
    if norm is None or norm.target is not ir.ops.fused_add_rms_norm.torch_op or norm.kwargs:
        return
    tensors, (eps, *variance_size) = norm.args[:3], norm.args[3:]
    if None in tensors or any(variance_size):
        return
    values, residual, weight = (each.meta["val"] for each in tensors)
    if not (values.dim() == 2 and values.dtype is residual.dtype is weight.dtype):
        return
    if len(weight) % VECTOR_VALUES or len(weight) > MAX_NORM_FEATURES:
        return
    _retarget(norm, _NORM, *tensors, eps)
    logger.info_once("awq runs the norms ahead of its matmuls.")


def _retarget(node: fx.Node, op: Any, *arguments: Any) -> None:
    node.target, node.args = op, arguments
    node.meta.pop("eager_input_vals", None)  # Inductor would hold the new op to the old one's strides


@functools.cache
def _gate_patterns(dtype: torch.dtype) -> pattern_matcher.PatternMatcherPass:
    """They are traced, since each release of torch spells an activation in other primitives."""

    def follows_a_matmul(match: pattern_matcher.Match) -> bool:
        matmul = match.kwargs["gate_up"]
        is_only_reader = matmul.target is _LINEAR and matmul.users.keys() <= set(match.nodes)
        return is_only_reader and matmul.meta["val"].dim() == 2 and matmul.args[3] % (2 * VECTOR_VALUES) == 0

    def register(kind: str) -> None:
        def spelt_out(gate_up: Tensor) -> Tensor:
            features = gate_up.shape[-1] // 2
            return ACTIVATIONS[kind](gate_up[..., :features]) * gate_up[..., features:]

        def whole(gate_up: Tensor) -> Tensor:
            return _GATE(gate_up, kind)

        example = [torch.empty(2, 2 * VECTOR_VALUES, dtype=dtype)]
        tracer: Any = pattern_matcher.fwd_only
        pattern_matcher.register_replacement(spelt_out, whole, example, tracer, patterns, follows_a_matmul)

    patterns: Any = pattern_matcher.PatternMatcherPass()
    for kind in ACTIVATIONS:
        register(kind)
    return patterns


def _gated_linear(kind: str, x: Tensor, bias: Tensor | None, *flat: Any) -> Tensor:
    weight = unflatten(*flat)
    if fused.takes(weight, len(x), x.dtype):
        return fused.linear(x, weight, bias, gate=kind)
    return gated_activation(w4a16.linear(x, weight, bias), kind)


declare(
    "gated_linear",
    f"(str kind, Tensor x, Tensor? bias, {schema('weight')}) -> Tensor",
    _gated_linear,
    lambda kind, x, bias, words, outputs, *_: x.new_empty(x.shape[0], outputs // 2),
)
declare(
    "sum_and_rms_norm",
    "(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
    sum_and_rms_norm,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
_LINEAR, _GATE = torch.ops.awq.w4a16_linear.default, torch.ops.awq.gated_activation.default
_GATED_LINEAR, _NORM = torch.ops.awq.gated_linear.default, torch.ops.awq.sum_and_rms_norm.default
