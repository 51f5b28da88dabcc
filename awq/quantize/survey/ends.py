"""The two ends of the pass back: from the logits to the last block, and from the first block to the embedding."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from awq.hf.ends import embedding_scale
from awq.quantize.solve.sensitivity import output_weights, repeatable_gradients
from awq.quantize.survey.watch import Sums, Watch
from awq.quantize.trace.chain import BlockChain, in_runs


def from_logits(
    chain: BlockChain, head: nn.Module | None, outputs: Sequence[Tensor], seeds: Sequence[int], device: torch.device
) -> tuple[list[Tensor], Sums | None]:
    """The gradients at the last block's `outputs`, and the sums of the `head` if one is given."""
    gradients = []
    with ExitStack() as hooks, repeatable_gradients(device):
        watch = None if head is None else Watch({"": head}, True, [], hooks)
        for output, seed in zip(outputs, seeds, strict=True):
            generator, output = torch.Generator(device).manual_seed(seed), output.to(device)
            if not chain.gives_logits:  # then all directions count alike
                gradients.append(_signs(output, generator) * output_weights(output).sqrt())
                continue
            parts = []
            for hidden in in_runs(output):
                logits = chain.logits(hidden := hidden.clone().requires_grad_())
                parts.append(torch.autograd.grad(logits, hidden, _noise(logits.detach(), generator))[0].flatten(0, 1))
                if watch is not None:
                    watch.add()
            gradients.append(torch.cat(parts).view(output.shape))
    return gradients, watch.sums if watch else None


def to_embedding(chain: BlockChain, embedding: Any, input_ids: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sums:
    """The embedding's sums. It is a layer turned around: a token picks the output, and its gradient is the input."""
    weight = embedding.weight
    sums, rows = Sums(len(weight), weight.shape[1], weight.device), []
    assert sums.inputs is not None

    def keep(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        rows.append(output.detach().requires_grad_())
        return rows[-1].clone()

    with embedding.register_forward_hook(keep), repeatable_gradients(weight.device):
        for ids, gradient in zip(input_ids, gradients, strict=True):
            hidden = chain.first_input(ids)
            (found,) = torch.autograd.grad(hidden, rows[0], gradient.to(hidden))
            found = found.flatten(0, -2) * embedding_scale(embedding)
            rows.clear()
            energies = torch.zeros(len(weight), device="cpu").index_add_(0, ids.flatten(), found.square().sum(1).cpu())
            sums.importance += energies.to(weight.device)
            sums.inputs.add(0, found, None, None)
            sums.inputs.tokens += len(found)
    return sums


def joined(embedding: Sums, head: Sums) -> Sums:
    """The sums of one weight that serves as both. A row counts by its share in each one's loss."""
    assert embedding.inputs is not None
    assert head.inputs is not None
    share = head.inputs.hessian[0].trace() / head.importance.sum()
    embedding.importance += head.importance * share.nan_to_num(0, 0, 0)
    embedding.inputs.hessian += head.inputs.hessian
    return embedding


def _noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Its covariance is `diag(p) - p p'`, as that of a sampled token's gradient is, but it has no long tail."""
    probabilities = logits.softmax(-1)
    noise = probabilities.sqrt().mul_(_signs(logits, generator))
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(like).random_(2, generator=generator).mul_(2).sub_(1)
