"""Watching a block run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from awq.hf.tree import weight_of
from awq.quantize.trace.chain import Call


@dataclass(frozen=True)
class Visit:
    """One run of a module."""

    name: str
    input: Tensor  # the very tensor, kept alive so that no other can take its address
    output: Tensor  # the first, if there are several
    is_plain: bool  # one tensor in, one out

    @property
    def input_identity(self) -> tuple[int, ...]:
        """The same for a tensor and for its views with the tokens flattened."""
        return self.input.data_ptr(), self.input.numel(), self.input.shape[-1], self.input.stride(-1)


def trace(block: nn.Module, hidden: Tensor, call: Call, also: Collection[str] = ()) -> list[Visit]:
    """Each run of a module that has a weight or is in `also`, as they end. A nameless last one is the block's."""
    visits = []

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if args and isinstance(args[0], Tensor) and args[0].dim() > 1 and outputs:
            is_plain = len(args) == 1 and not kwargs and isinstance(output, Tensor)
            visits.append(Visit(name, args[0], outputs[0].clone(), is_plain))  # the block may change it in place

    with ExitStack() as hooks:
        for name, module in block.named_modules():
            if name in also or (name and isinstance(getattr(module, "weight", None), nn.Parameter)):
                hooks.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
        output = call(block, hidden.clone())
    return [*visits, Visit("", output, output - hidden, True)]


@contextmanager
def watching_weights(block: nn.Module, layers: Collection[str]) -> Iterator[set[str]]:
    """Collects those of the layers whose weight is used by other code than their own. A quantized layer has none."""
    owners = {id(weight_of(block, name)): name for name in layers}
    watcher = _WeightWatcher(owners)
    with ExitStack() as hooks, watcher:
        for name in layers:
            layer, owner = block.get_submodule(name), owners[id(weight_of(block, name))]  # one name for tied layers
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=owner: watcher.running.add(name)))
            hooks.enter_context(layer.register_forward_hook(lambda *_, name=owner: watcher.running.discard(name)))
        yield watcher.read


class _WeightWatcher(TorchFunctionMode):
    def __init__(self, owners: dict[int, str]) -> None:
        super().__init__()
        self.owners = owners
        self.running: set[str] = set()
        self.read: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        used = {self.owners[id(leaf)] for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.owners}
        self.read |= used - self.running
        return func(*args, **(kwargs or {}))
