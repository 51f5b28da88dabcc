"""Running the solver on a whole model, without the rest of a job."""

import copy
from types import SimpleNamespace

import torch
from support.tiny import token_ids

from awq.hf.experts import find_experts, is_router
from awq.quant.choices import PER_CHANNEL, SCHEMES, W4A16
from awq.quant.grid import Grid
from awq.quant.spec import WeightSpec
from awq.quantize.options import EFFORTS
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.block import solve_block
from awq.quantize.solve.codes import round_to_nearest
from awq.quantize.solve.precision import exact_fp32
from awq.quantize.solve.rotate.inputs import rounding_hook
from awq.quantize.solve.streams import CalibrationBatch
from awq.quantize.trace.blocks import linear_layers
from awq.quantize.trace.chain import BlockChain
from awq.quantize.trace.structure import find_structure

GROUP_SIZE = 32
GRID = Grid(WeightSpec(GROUP_SIZE))


def matrices(block):
    """Views of all that is to be quantized, by layer."""
    layers = {name: layer.weight.data for name, layer in linear_layers(block).items() if not is_router(block, name)}
    for group in find_experts(block):
        for index in range(group.count):
            layers |= zip(group.names(index), group.weights(block, index), strict=True)
    return {name: weight for name, weight in layers.items() if len(weight) % 8 == 0}


def rounded_to_nearest(model):
    model = copy.deepcopy(model)
    for block in BlockChain(model).blocks.values():
        for weight in matrices(block).values():
            weight.copy_(round_to_nearest(weight[None].float(), GRID).dequantize(GRID)[0])
    return model


@torch.no_grad()
def solve(
    model, device="cpu", effort="default", samples=None, held_out=(), edit=None, scheme=W4A16, group=None, **spec
):
    """`.model` is an fp32 copy with the stored weights, `.blocks` the results, `.batches` the streams after them."""
    device, effort = torch.device(device), EFFORTS.get(effort, effort)
    spec = WeightSpec(GROUP_SIZE if scheme == W4A16 else PER_CHANNEL, input_bits=SCHEMES[scheme], **spec)
    result = SimpleNamespace(model=copy.deepcopy(model).float(), blocks=[], batches=[])
    with exact_fp32(), torch.autocast("cpu", enabled=False):
        chain = BlockChain(result.model)
        for part, is_held_out in (([token_ids(16, 64)] if samples is None else samples, False), (held_out, True)):
            for hidden, calls in map(chain.record, part):
                result.batches.append(CalibrationBatch(hidden, hidden, calls, is_held_out))
        noise, calls = chain.probe()
        structures = []
        for block, call in zip(chain.blocks.values(), calls, strict=True):
            wanted = [*matrices(block), *(group.module for group in find_experts(block))]
            wanted = [name for name in wanted if ".experts." not in name]
            structures.append(find_structure(block, noise.to(device), call.to(device), wanted))
    for index, ((name, target), found) in enumerate(zip(chain.blocks.items(), structures, strict=True)):
        block = model.get_submodule(name)
        if edit is not None:  # only now that its structure is known
            edit(block)
        specs = dict.fromkeys((*linear_layers(block), *(each.module for each in found.experts)), spec)
        solved = solve_block(name, index, block, found, result.batches, specs, effort, Workers(device, group))
        result.blocks.append(solved)
        views = matrices(target)
        for layer, weight in solved.weights.items():
            views[layer].copy_(weight.dequantize())
            if weight.transform is not None:
                target.get_submodule(layer).register_forward_pre_hook(rounding_hook(weight.transform, 1))
        for parameter, value in solved.parameters.items():
            target.get_parameter(parameter).copy_(value)
    return result


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0, equal_nan=True)
