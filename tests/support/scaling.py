"""Folding random scales into a model, without rounding."""

import torch

from awq.quantize.options import Options
from awq.quantize.planner import make_plan
from awq.quantize.trace.blocks import with_linear_layers
from awq.quantize.trace.chain import BlockChain
from awq.quantize.trace.structure import find_structure


def structures(model, skipped=()):
    """Each block, with any Conv1D made linear, and what was found in it under the default plan."""
    plan, chain = make_plan(model, Options(skipped=tuple(skipped))), BlockChain(model)
    noise, calls = chain.probe()
    found = []
    for (name, block), call in zip(chain.blocks.items(), calls, strict=True):
        wanted, fixed = ([n.removeprefix(f"{name}.") for n in names] for names in (plan.units, plan.fixed))
        found.append((block, find_structure(with_linear_layers(block), noise.to(model.device), call, wanted, fixed)))
    return found


@torch.no_grad()
def scale_at_random(block, structure):
    """Returns how many inputs were scaled."""
    generator = torch.Generator().manual_seed(1)
    folds = {id(user.fold): user for user in (*structure.stages, *structure.experts) if user.fold}
    for user in folds.values():
        scales = torch.randn(4096, generator=generator).exp()[user.fold.channels]
        user.fold.apply(block, scales)
        layers = [layer for stage in structure.stages if stage.fold is user.fold for layer in stage.layers]
        weights = [block.get_submodule(name).weight for name in (*layers, *user.readers)]
        for group in (group for group in structure.experts if group.fold is user.fold):
            weights += [weight for index in range(group.count) for weight in group.weights(block, index)[:2]]
        for weight in weights:
            weight.mul_(scales)
    return len(folds)
