"""A model as a chain of blocks that can be run one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from awq.errors import InputError
from awq.messages import summary

PROBE_TOKENS = 8


class StopForward(Exception):
    """Raised by a hook that has what it came for."""


@dataclass(frozen=True)
class Call:
    """What the model passes to a block beside the hidden states: masks, positions and the like.

    It is recorded and never spelled out, as it differs between models, blocks and releases of transformers.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to(self, device: torch.device) -> "Call":
        """On `device`, in fp32."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(device).float() if tensor.is_floating_point() else tensor.to(device)

        return Call(*tree_map_only(Tensor, convert, (self.args, self.kwargs)))

    def __call__(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return _hidden_of(block(hidden, *self.args, **self.kwargs))


def unsupported(model: nn.Module, reason: str) -> InputError:
    return InputError(
        f"awq can't quantize {type(model).__name__}: {reason}. "
        "It takes dense decoders made of nn.Linear layers, such as Llama, Mistral, Qwen and Gemma."
    )


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks by name, in order: the list of modules that holds the most weights. Works on a skeleton too."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not lists:
        raise unsupported(model, "it has no list of blocks")
    prefix = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    modules = dict(lists[prefix].named_modules(prefix=prefix))
    if any(name.endswith(".experts") for name in modules):
        raise unsupported(model, "it is a mixture of experts")
    if len(dict(lists[prefix].named_parameters(remove_duplicate=False))) > len(list(lists[prefix].parameters())):
        raise unsupported(model, "its blocks share weights")
    for name, module in modules.items():
        if not isinstance(module, nn.Linear) and any(p.squeeze().dim() > 1 for p in module.parameters(recurse=False)):
            raise unsupported(model, f"{name} is a {type(module).__name__}")
    return {f"{prefix}.{index}": block for index, block in enumerate(lists[prefix])}


def linear_layers(block: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in block.named_modules() if isinstance(module, nn.Linear)}


class BlockChain:
    """Checks that a model's blocks feed each other and nothing else, and records how the model calls them."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.blocks = find_blocks(model)
        self._probe_ids = torch.arange(PROBE_TOKENS)[None] + 1
        self._outputs = self._check_chain()

    def record(self, input_ids: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's input and every block's call, found without running any block."""
        inputs: list[Tensor] = []
        calls: list[Call] = []

        def stand_in(index: int, forward: Callable[..., Any], hidden: Tensor, call: Call) -> Any:
            inputs.append(hidden)
            calls.append(call)
            output = self._outputs[index]
            return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

        self._run(input_ids, stand_in)
        return inputs[0], calls

    def probe(self) -> tuple[Tensor, list[Call]]:
        """Like `record`, for a few tokens of noise. Real activations have outliers that would hide a fault."""
        hidden, calls = self.record(self._probe_ids)
        return torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu"), calls

    def _check_chain(self) -> list[Any]:
        outputs: list[Any] = []

        def check(index: int, forward: Callable[..., Any], hidden: Tensor, call: Call) -> Any:
            previous = _hidden_of(outputs[-1]) if outputs else hidden
            chained = previous.shape == hidden.shape and torch.allclose(previous, hidden, 0, 0, equal_nan=True)
            if index != len(outputs) or hidden.dim() != 3 or not chained:
                raise unsupported(self.model, "its blocks don't form a plain chain")
            # On copies, so that blocks which pass state to each other through their arguments fail here.
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (call.args, call.kwargs))
            outputs.append(forward(hidden, *args, **kwargs))
            return outputs[-1]

        try:
            self._run(self._probe_ids, check)
        except (InputError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:  # the model's own code can fail in any way
            raise unsupported(
                self.model, f"its blocks don't run one at a time on token ids ({summary(error)})"
            ) from error
        if len(outputs) != len(self.blocks):
            raise unsupported(self.model, "some of its blocks never run")
        return outputs

    def _run(self, input_ids: Tensor, visit: Callable[[int, Callable[..., Any], Tensor, Call], Any]) -> None:
        """Run the model as far as its last block, with `visit` in the place of each block's forward."""

        def patched(index: int, forward: Callable[..., Any]) -> Callable[..., Any]:
            def call(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
                output = visit(index, forward, hidden_states, Call(args, kwargs))
                if index == len(self.blocks) - 1:
                    raise StopForward
                return output

            return call

        with _patching(list(self.blocks.values()), patched), suppress(StopForward), torch.no_grad():
            input_ids = input_ids.to(self.model.device)
            # Given no mask, transformers fails to build a batch's sliding window under torch 2.4.
            self.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)


@contextmanager
def _patching(
    blocks: list[nn.Module], patched: Callable[[int, Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    own = [vars(block).get("forward") for block in blocks]
    try:
        for index, block in enumerate(blocks):
            block.forward = patched(index, block.forward)
        yield
    finally:
        for block, forward in zip(blocks, own, strict=True):
            vars(block).pop("forward", None)
            if forward is not None:
                block.forward = forward


def _hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
