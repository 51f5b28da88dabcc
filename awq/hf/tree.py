"""Small tools for trees of modules, and for the trees of tensors that pass between them."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map
from transformers import Cache, PretrainedConfig

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def replace(root: nn.Module, name: str, value: nn.Module | torch.Tensor) -> None:
    """Set the submodule, parameter or buffer with a dotted name."""
    parent, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(parent), attribute, value)


def set_parameter(root: nn.Module, name: str, value: torch.Tensor) -> None:
    replace(root, name, nn.Parameter(value, requires_grad=False))


def weight_of(root: nn.Module, module: str) -> torch.Tensor:
    return root.get_parameter(f"{module}.weight")


def is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def working_copy(
    module: ModuleT,
    device: torch.device | None,
    dtype: torch.dtype | None,
    stand_ins: Mapping[str, nn.Module] | None = None,
) -> ModuleT:
    """A copy on `device` with its parameters in `dtype`, and with `stand_ins` in the place of the submodules so named.

    A tensor that needs no conversion is shared with the original, so replace the copy's tensors, never write to them.
    Buffers keep their type: rotary frequencies must stay in fp32. The config is shared too.
    """
    converted: dict[int, object] = {id(module.get_submodule(name)): new for name, new in (stand_ins or {}).items()}

    def convert(part: nn.Module) -> None:
        converted.update({id(value): value for value in vars(part).values() if isinstance(value, PretrainedConfig)})
        for buffer in part.buffers(recurse=False):
            converted[id(buffer)] = buffer.to(device)
        for parameter in part.parameters(recurse=False):
            if id(parameter) not in converted:
                moved = parameter.detach().to(device)
                converted[id(parameter)] = nn.Parameter(moved.to(dtype or moved.dtype), requires_grad=False)

    pending: list[nn.Module] = [module]
    while pending:
        convert(part := pending.pop())
        pending += [child for child in part.children() if id(child) not in converted]
    return copy.deepcopy(module, converted)


@contextmanager
def forwarding_to(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """For a while, calling the module calls `forward` in place of its own. Its hooks still run."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A block's arguments or output, in containers of its own and with each tensor converted. A cache is shared."""

    def leaf(item: Any) -> Any:
        if isinstance(item, UserDict):  # as Gemma's shared keys come; pytrees don't look inside one
            return type(item)(map_tensors(convert, item.data))
        return convert(item) if isinstance(item, torch.Tensor) else item

    return tree_map(leaf, value, is_leaf=lambda item: isinstance(item, Cache))


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found
