"""A model as a chain of blocks that can be run one at a time."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from awq.errors import AWQError, is_out_of_memory
from awq.hf.tasks import Extra, Task, run, task_of
from awq.hf.tree import forwarding_to, map_tensors, tensors_in
from awq.quantize.inputs.batch import PROBE_TOKENS, probe_input
from awq.quantize.trace.blocks import find_blocks, unsupported
from awq.support.messages import summary

POSITIONS_AT_ONCE = 512  # of logits; a whole batch's would take gigabytes


class StopForward(Exception):
    """Raised by a hook that has what it came for."""


class Entry(NamedTuple):
    """Hidden states that the model brings in before a block."""

    hidden: Tensor
    is_added: bool  # to the last block's output, as some models add images; otherwise a decoder starts from them

    def after(self, previous: Tensor) -> Tensor:
        return previous + self.hidden.to(previous.device) if self.is_added else self.hidden


@dataclass(frozen=True)
class Call:
    """What the model passes to a block beside the hidden states: masks, positions and the like.

    It is recorded and never spelled out, as it differs between models, blocks and releases of transformers.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    entry: Entry | None = None  # whoever carries the hidden states applies it

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Call":
        return self.map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype))

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Call":
        """A copy with containers of its own."""
        return Call(map_tensors(convert, self.args), map_tensors(convert, self.kwargs), self.entry)

    def __call__(self, block: Callable[..., Any], hidden: Tensor) -> Tensor:
        own = self.map(lambda tensor: tensor)  # a block may leave things for later ones in a dictionary
        return _hidden_of(block(hidden, *own.args, **own.kwargs))


# What runs in a block's place: from the block's name, its hidden states and the rest of its arguments.
_Visitor = Callable[[str, Tensor, Call], Any]


class BlockChain:
    """Checks that a model's blocks feed each other, and records how the model calls them.

    With `load_block`, which gives a block by its name, the model's own blocks need no weights.
    """

    def __init__(self, model: PreTrainedModel, load_block: Callable[[str], nn.Module] | None = None) -> None:
        self.model = model
        self._device = model.get_input_embeddings().get_parameter("weight").device
        self._load_block = load_block
        self._listed = list(find_blocks(model))
        self._task = task_of(model)
        self._outputs: dict[str, Any] = {}  # on the probe; they show what a stand-in must return
        self._passes_state = False  # whether a block's arguments depend on the blocks before it, as shared keys do
        self.gives_logits = True  # whether the logits follow from the last block's output [B, T, ...] alone
        with self._explaining_failure():
            self._probe = probe_input(model, self._task)
            self._check()

    @property
    def is_plain(self) -> bool:
        """Whether hidden states are all that goes from block to block, and from the last to the head."""
        return self.gives_logits and not self._passes_state

    @property
    def has_two_stacks(self) -> bool:
        return any(map(self._starts_again, self._outputs))

    @property
    def blocks(self) -> dict[str, nn.Module]:
        """The blocks that text passes through, in order. Others may run only on images."""
        return {name: self.model.get_submodule(name) for name in self._outputs}

    def on(self, model: PreTrainedModel) -> "BlockChain":
        """The same chain in another copy of the model, or in a skeleton that holds no memory. Nothing is run."""
        chain = copy.copy(self)
        chain.model = model
        return chain

    def record(self, input_ids: Tensor, extra: Extra | None = None) -> tuple[Tensor, list[Call]]:
        """The first block's input and every block's call. No block runs, unless the blocks pass state."""
        inputs: list[Tensor] = []
        calls: list[Call] = []
        previous: Tensor | None = None

        def visit(name: str, hidden: Tensor, call: Call) -> Any:
            nonlocal previous
            inputs[:] = inputs or [hidden.clone()]
            if self._starts_again(name):
                call = replace(call, entry=Entry(hidden.clone(), is_added=False))
            elif previous is not None and not _same(previous, hidden):
                call = replace(call, entry=Entry(hidden - previous, is_added=True))
            calls.append(call.map(lambda tensor: tensor))
            if len(calls) == len(self._outputs):
                raise StopForward
            output = self._run_block(name, hidden, call) if self._passes_state else self._stand_in(name, hidden)
            previous = _hidden_of(output).clone() if extra else None  # on text alone, the check has shown no change
            return output

        with suppress(StopForward), torch.no_grad():
            self._run(input_ids, extra or {}, visit)
        return inputs[0], calls

    def first_input(self, input_ids: Tensor, extra: Extra | None = None) -> Tensor:
        """The first block's input, with the gradients that lead to it."""
        inputs = []

        def visit(name: str, hidden: Tensor, call: Call) -> Any:
            inputs.append(hidden)
            raise StopForward

        with suppress(StopForward):
            self._run(input_ids, extra or {}, visit)
        return inputs[0]

    def pass_around_blocks(self) -> None:
        """Run all of the model but its blocks, on a few tokens."""
        self._run(*self._probe, lambda name, hidden, call: self._stand_in(name, hidden))

    def probe(self) -> tuple[Tensor, list[Call]]:
        """Noise for a few tokens, and every block's call. Real activations have outliers that would hide a fault."""
        hidden, calls = self.record(*self._probe)
        return noise_like(hidden), calls

    def logits(self, hidden: Tensor) -> Tensor:
        """What the model makes of its last block's output [B, T, ...]: the final norm, the head and any scaling."""
        last = next(reversed(self._outputs))
        input_ids = torch.ones(hidden.shape[:2], dtype=torch.int64)

        def visit(name: str, given: Tensor, call: Call) -> Any:
            return self._stand_in(name, hidden.to(given, copy=True) if name == last else given)

        return self._run(input_ids, {}, visit)

    @torch.no_grad()
    def _check(self) -> None:
        calls: list[Call] = []
        not_a_chain = unsupported(self.model, "its blocks don't form a plain chain")

        def visit(name: str, hidden: Tensor, call: Call) -> Any:
            previous = _hidden_of(next(reversed(self._outputs.values()), hidden))
            has_tokens = self._task is Task.TRANSCRIPTION or not hidden.shape[:-1].numel() % PROBE_TOKENS
            if name in self._outputs or not has_tokens or not (self._starts_again(name) or _same(previous, hidden)):
                raise not_a_chain
            calls.append(call.map(Tensor.clone))
            output = self._run_block(name, hidden, call)
            self._outputs[name] = map_tensors(Tensor.clone, output)
            return output

        weights = [weight for name in self._listed for weight in self.model.get_submodule(name).parameters()]
        weights = [weight for weight in weights if not weight.is_inference()]  # torch counts no writes to those
        versions = [weight._version for weight in weights]
        logits = self._run(*self._probe, visit)
        if versions != [weight._version for weight in weights]:
            raise unsupported(self.model, "it changes its own weights as it runs")
        if not self._outputs:
            raise not_a_chain
        last = _hidden_of(next(reversed(self._outputs.values())))
        first, replayed = self.record(*self._probe)
        if last.shape != start_of(replayed, first).shape:
            raise not_a_chain
        for real, recorded in zip(calls, replayed, strict=True):
            ours, theirs = (tensors_in((call.args, call.kwargs)) for call in (recorded, real))
            self._passes_state |= len(ours) != len(theirs) or not all(map(_same, ours, theirs))
        is_by_token = self._task is Task.GENERATION and last.shape[:2] == self._probe.ids.shape
        self.gives_logits = is_by_token and _same(self.logits(last), logits)

    def _starts_again(self, name: str) -> bool:
        """Whether the block is a decoder's first, after those of an encoder."""
        return name.endswith(".0") and name != self._listed[0]

    def _stand_in(self, name: str, hidden: Tensor) -> Any:
        output = self._outputs[name]
        return hidden if isinstance(output, Tensor) else (hidden, *map_tensors(torch.zeros_like, output[1:]))

    def _run_block(self, name: str, hidden: Tensor, call: Call) -> Any:
        if self._load_block is not None:
            return self._load_block(name)(hidden, *call.args, **call.kwargs)
        return type(block := self.model.get_submodule(name)).forward(block, hidden, *call.args, **call.kwargs)

    def _run(self, input_ids: Tensor, extra: Extra, visit: _Visitor) -> Tensor:
        with _visiting({name: self.model.get_submodule(name) for name in self._listed}, visit):
            return run(self.model, self._task, input_ids.to(self._device), extra)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the model's own code can fail in any way
            if isinstance(error, AWQError) or is_out_of_memory(error):
                raise
            reason = f"its blocks don't run one at a time on token ids ({summary(error)})"
            raise unsupported(self.model, reason) from error


@contextmanager
def _visiting(blocks: dict[str, nn.Module], visit: _Visitor) -> Iterator[None]:
    def patched(name: str, first: str) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop(first)
            return visit(name, hidden, Call(args[1:], kwargs))

        return forward

    with ExitStack() as patches:
        for name, block in blocks.items():
            first = [*inspect.signature(type(block).forward).parameters][1]
            patches.enter_context(forwarding_to(block, patched(name, first)))
        yield


def noise_like(hidden: Tensor) -> Tensor:
    return torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu")


def start_of(calls: Sequence[Call], first: Tensor) -> Tensor:
    """The hidden states that the last of these blocks descends from, where `first` went into the first."""
    starts = [call.entry.hidden for call in calls if call.entry and not call.entry.is_added]
    return starts[-1] if starts else first


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other.to(one), 0, 0, equal_nan=True)


def _hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def in_runs(hidden: Tensor) -> list[Tensor]:
    """A batch's hidden states [B, T, H] in order, as whole samples or parts of one, for `logits`."""
    samples = hidden.split(max(1, POSITIONS_AT_ONCE // hidden.shape[1]))
    return [run for some in samples for run in some.split(POSITIONS_AT_ONCE, 1)]
