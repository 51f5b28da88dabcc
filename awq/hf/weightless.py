"""Layers that a model asks for their weight, and that may answer None. A quantized layer has no weight to give."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from awq.modules.quant_linear import QuantLinear

_T5_MLPS = ("DenseActDense", "DenseGatedActDense")  # they want the weight's type, if it is a tensor


def tolerated_layers(root: nn.Module) -> Iterator[str]:
    return (f"{name}.wo" for name, module in root.named_modules() if type(module).__name__.endswith(_T5_MLPS))


def answer_with_none(root: nn.Module) -> None:
    for name in tolerated_layers(root):
        layer: Any = root.get_submodule(name)
        if type(layer) is QuantLinear:
            vars(layer)["weight"] = None
