"""Gradient descent on the finished model's own KL, over what is still continuous: group scales and the norms' gains.

It undoes what the errors of all blocks have in common, which is most at 2 and 3 bits. No code changes.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from awq.formats.plain import QuantizedWeight
from awq.hf import tree
from awq.hf.experts import find_experts
from awq.modules.quant_linear import QuantLinear
from awq.quant.grid import Grid
from awq.quantize.job import Job
from awq.quantize.run.source import Source
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.sensitivity import repeatable_gradients
from awq.quantize.solve.streams import to_check_on
from awq.quantize.trace.blocks import find_blocks
from awq.quantize.trace.chain import in_runs
from awq.support.memory import free_memory
from awq.support.progress import progress

LEARNING_RATE = 1e-3  # of the factors at 4 bits; it doubles for each bit less
WARM_UP = 0.1  # of the steps; after those the rate falls to zero
MAX_KEPT_SHARE = 0.4  # of the device's free memory, for codes; past that, each block is read again for each step
TRUNK = ""  # in place of a block's name


def can_distill(job: Job, input_ids: Sequence[Tensor]) -> bool:
    has_experts = any(map(find_experts, find_blocks(job.model).values()))
    is_wanted = job.effort.tunes and not (
        job.plan.recipe.default.input_bits or job.options.scale_only or job.plan.is_gguf
    )
    return is_wanted and job.is_plain_chain and not has_experts and bool(to_check_on([*range(len(input_ids))]))


def distill(job: Job, result: Source, input_ids: Sequence[Tensor], targets: Sequence[Tensor]) -> dict[str, Tensor]:
    """New values for some of the tensors of the `result`, as stored and by the model's names.

    `targets` are the batches' hidden states after the original's last block. There are no new values unless they are
    better on batches that were set aside.
    """
    with job.exactly(), fast_fp32(job.device):
        student = _Student(job, result, input_ids, targets)
        unseen = to_check_on([*range(len(input_ids))])
        before = sum(map(student.loss, unseen))
        student.descend([number for number in range(len(input_ids)) if number not in unseen])
        return student.stored_tensors() if sum(map(student.loss, unseen)) < before else {}


class _ScaledLinear(nn.Module):
    """A quantized layer whose `scales` are a parameter."""

    def __init__(self, layer: QuantLinear) -> None:
        super().__init__()
        self.original, self.bias = layer.unpack(), None if layer.bias is None else layer.bias.float()
        self.scales = nn.Parameter(self.original.scales)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.original
        levels = weight.q.unflatten(1, (-1, weight.group_size)).float().sub_(weight.zeros[..., None])
        return F.linear(x, (levels * self.scales[..., None]).flatten(1), self.bias)

    def stored(self, scales: Tensor) -> QuantizedWeight:
        return replace(self.original, scales=Grid(self.original.spec).as_stored(scales))


class _Student:
    """The quantized model, with a factor on each value that is tuned. It runs one block at a time."""

    def __init__(self, job: Job, result: Source, input_ids: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        self._job, self._result, self._targets = job, result, targets
        self._batches = job.embed((ids, False) for ids in input_ids)
        self._teacher = job.runnable_chain()
        self._chain = job.with_quantized_ends(self._teacher)
        codes = sum(unit.weights for unit in job.plan.units.values())
        self._keeps = codes <= MAX_KEPT_SHARE * free_memory(job.device)
        self._kept: dict[str, nn.Module] = {TRUNK: self._chain.model}
        self._starts: dict[str, dict[str, Tensor]] = {}  # by part and parameter, in their stored types
        self._factors: dict[str, dict[str, Tensor]] = {}
        for part in (*job.blocks(), TRUNK):
            self._starts[part] = self._tunable(part)
            self._factors[part] = {
                name: torch.ones_like(start, dtype=torch.float32) for name, start in self._starts[part].items()
            }

    def loss(self, number: int) -> float:
        """The cross-entropy from the original on one batch, with the values as they would be stored."""
        hidden = self._forward(number, as_stored=True)[-1]
        self._prepared(TRUNK, as_stored=True)
        runs = zip(*(in_runs(each) for each in (hidden, self._targets[number])), strict=True)
        return sum(float(self._cross_entropy(*pair)) for pair in runs)

    def descend(self, numbers: list[int]) -> None:
        groups = [
            (self._job.plan.recipe.of(f"{part}.{name}".removesuffix(".scales")).bits, factor)
            for part, factors in self._factors.items()
            for name, factor in factors.items()
        ]
        rates = {bits: LEARNING_RATE * 2.0 ** (4 - bits) for bits, _ in groups}
        settings = [{"params": [f for own, f in groups if own == bits], "lr": rate} for bits, rate in rates.items()]
        optimizer, steps = torch.optim.Adam(settings, betas=(0.9, 0.99), eps=1e-12), len(numbers)
        order = torch.randperm(steps, generator=torch.Generator().manual_seed(0), device="cpu").tolist()
        with progress("Distilling", steps, "step") as bar:
            for step, index in enumerate(order):
                self._backward(numbers[index])
                share = min(1, (step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps))
                for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                    group["lr"] = rate * share
                optimizer.step()
                bar.update()

    def stored_tensors(self) -> dict[str, Tensor]:
        tensors, scales = {}, self._job.plan.config.format.scales
        for part in self._factors:
            module = self._module(part)
            for name, value in self._values(part, as_stored=True).items():
                owner, full = name.rpartition(".")[0], f"{part}.{name}".removeprefix(".")
                if isinstance(layer := module.get_submodule(owner), _ScaledLinear):
                    tensors[f"{part}.{owner}.{scales}"] = self._job.pack(layer.stored(value))[scales]
                else:
                    tensors[full] = value.to("cpu", self._starts[part][name].dtype)
        return tensors

    def _forward(self, number: int, as_stored: bool = False) -> list[Tensor]:
        """Each block's input, and the last one's output."""
        batch = self._batches[number]
        states = [batch.quantized.to(self._job.device)]
        for name, call in zip(self._job.blocks(), batch.calls, strict=True):
            states.append(call.to(self._job.device)(self._prepared(name, as_stored), states[-1].clone()))
        return states

    def _backward(self, number: int) -> None:
        """Gives each factor its gradient on one batch."""
        states, calls = self._forward(number), self._batches[number].calls
        with repeatable_gradients(self._job.device):
            hidden, trunk = states.pop().requires_grad_(), self._prepared(TRUNK)
            for ours, theirs in zip(in_runs(hidden), in_runs(self._targets[number]), strict=True):
                self._cross_entropy(ours, theirs).backward()
            self._take_gradients(TRUNK, trunk)
            for name, call in zip(reversed(self._job.blocks()), reversed(calls), strict=True):
                gradient, hidden, block = hidden.grad, states.pop().requires_grad_(), self._prepared(name)
                call.to(self._job.device)(block, hidden.clone()).backward(gradient)
                self._take_gradients(name, block)

    def _take_gradients(self, part: str, module: nn.Module) -> None:
        for name, factor in self._factors[part].items():
            gradient = module.get_parameter(name).grad
            factor.grad = None if gradient is None else gradient * self._starts[part][name]

    def _cross_entropy(self, hidden: Tensor, target: Tensor) -> Tensor:
        wanted = self._teacher.logits(target.to(hidden)).flatten(0, 1).softmax(-1)
        logits = self._chain.logits(hidden).clamp(min=torch.finfo(torch.float16).min)  # some rule tokens out
        return F.cross_entropy(logits.flatten(0, 1), wanted, reduction="sum")

    def _values(self, part: str, as_stored: bool) -> dict[str, Tensor]:
        starts = self._starts[part]
        values = {name: starts[name] * factor for name, factor in self._factors[part].items()}
        return {name: value.to(starts[name].dtype).float() for name, value in values.items()} if as_stored else values

    def _prepared(self, part: str, as_stored: bool = False) -> nn.Module:
        """A part, with the present values in new parameters."""
        module = self._module(part)
        for name, value in self._values(part, as_stored).items():
            tree.replace(module, name, nn.Parameter(value))
        return module

    def _tunable(self, part: str) -> dict[str, Tensor]:
        """A part's scales and gains."""
        module, found = self._module(part), {}
        for name, parameter in module.named_parameters():
            if isinstance(module.get_submodule(name.rpartition(".")[0]), _ScaledLinear):
                found[name] = parameter.detach()
            elif parameter.dim() == 1 and name.endswith(".weight") and not parameter.is_meta:
                stored = self._job.model.get_parameter(f"{part}.{name}".removeprefix("."))
                found[name] = parameter.detach().to(stored.dtype)
        return found

    def _module(self, part: str) -> nn.Module:
        if (module := self._kept.get(part)) is None:
            module = self._result.load(part, self._job.device, torch.float32)
            for name, layer in list(module.named_modules()):
                if isinstance(layer, QuantLinear):
                    tree.replace(module, name, _ScaledLinear(layer))
            if self._keeps:
                self._kept[part] = module
        return module
