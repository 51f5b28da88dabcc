"""Small tools for module trees."""

import copy
from typing import TypeVar

import torch
from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def replace(root: nn.Module, name: str, value: nn.Module | torch.Tensor) -> None:
    """Set the submodule, parameter or buffer with a dotted name."""
    parent, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(parent), attribute, value)


def set_parameter(root: nn.Module, name: str, value: torch.Tensor) -> None:
    replace(root, name, nn.Parameter(value, requires_grad=False))


def weight_of(root: nn.Module, module: str) -> torch.Tensor:
    return root.get_parameter(f"{module}.weight")


def working_copy(module: ModuleT, device: torch.device, dtype: torch.dtype) -> ModuleT:
    """A copy on `device` with its parameters in `dtype`.

    A tensor that needs no conversion is shared with the original, so replace the copy's tensors, never write to them.
    Buffers keep their type: rotary frequencies must stay in fp32.
    """
    converted: dict[int, object] = {id(buffer): buffer.to(device) for buffer in module.buffers()}
    for parameter in module.parameters():
        converted[id(parameter)] = nn.Parameter(parameter.detach().to(device).to(dtype), requires_grad=False)
    return copy.deepcopy(module, converted)
