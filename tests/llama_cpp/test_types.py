"""The types' grids and bytes, and the mixes of them."""

import numpy as np
import pytest
import torch
from support.gguf_models import save_source

from awq.checkpoint.reader import Checkpoint
from awq.gguf.description import describe
from awq.gguf.mixes import mixed_type
from awq.gguf.reader import dequantized
from awq.gguf.writer import write_gguf
from awq.hf.load import load_model
from awq.quant.block_grid import grid_of
from awq.quant.blocks import TYPES
from awq.quant.choices import GGUF_MIXES
from awq.quantize.solve.codes import rescaled, round_to_nearest
from awq.quantize.solve.gptq import Gptq


def problem(device="cpu", outputs=32, inputs=512):
    generator = torch.Generator().manual_seed(0)
    weight, x, mixing = (torch.randn(size, inputs, generator=generator) for size in (outputs, 2048, inputs))
    x += torch.randn(2048, 64, generator=generator) @ mixing[:64] / 4
    return (weight * 0.05).to(device), (x.T @ x).to(device)


def solved(weight, hessian, spec, sweeps=3):
    return Gptq(hessian[None].clone(), grid_of(spec), 16, sweeps)(weight[None])


def from_bytes(weight):
    return dequantized(weight.pack().cpu().numpy(), weight.spec.name)


@pytest.mark.parametrize("spec", TYPES.values(), ids=TYPES)
def test_the_bytes_hold_what_the_solver_measured_and_each_step_gains(spec, device):
    (weight, hessian), grid = problem(device), grid_of(spec)
    found = [round_to_nearest(weight[None], grid), solved(weight, hessian, spec, 0), solved(weight, hessian, spec)]
    losses = []
    for codes in found:
        stored = from_bytes(codes.weight(0, grid)).to(device)
        torch.testing.assert_close(stored, codes.dequantize(grid)[0], rtol=0, atol=1e-7)
        losses.append(float(((error := stored - weight) @ hessian * error).sum()))
    assert losses[2] < 0.99 * losses[1] and losses[1] < 0.4 * losses[0]


@pytest.mark.parametrize("spec", TYPES.values(), ids=TYPES)
def test_awkward_rows_are_rounded_and_rescaled(spec):
    weight, hessian = problem(outputs=8)
    weight[0], weight[1], weight[2], weight[3] = 0, 0.25, -weight[2].abs(), weight[3].abs()
    weight[4, :256], weight[5], weight[6] = 0, weight[5] * 1e-9, weight[6] * 1e3
    weight[7, 100] = 30
    rounded = solved(weight, hessian, spec).weight(0, grid_of(spec))
    values = from_bytes(rounded)
    assert torch.equal(values, rounded.dequantize())
    assert ((values - weight).norm(dim=1) <= 3.5 * 2**-spec.bits * weight.norm(dim=1) + 1e-4).all()
    factors = torch.linspace(0.5, 3, 8)[:, None]
    error = from_bytes(rescaled(rounded, factors)) - values * factors
    assert (error.norm(dim=1) <= 0.01 * values.norm(dim=1) + 1e-4).all()


def described(folder):
    model = load_model(Checkpoint(folder), "cpu", torch.float32)
    return model, describe(Checkpoint(folder), model)


def test_llama_cpp_dequantizes_each_type_to_our_values(llama_cpp, library, tmp_path):
    model, description = described(save_source(tmp_path, hidden_size=512, head_dim=64, intermediate_size=256))
    slots = [slot for slot in description.slots if slot.layers and slot.heads is None]
    weights = {
        slot.layers[0]: round_to_nearest(model.get_parameter(slot.keys[0])[None], grid).weight(0, grid)
        for slot, grid in zip(slots, map(grid_of, TYPES.values()), strict=True)
    }
    tensors = (
        slot.arrange(weights, lambda name: weights[name].pack(), model.get_parameter) for slot in description.slots
    )
    write_gguf(path := tmp_path / "all.gguf", description, None, {n: w.spec for n, w in weights.items()}, tensors)
    theirs = {tensor.name: tensor.data for tensor in library.GGUFReader(llama_cpp.requantized(path, "F32")).tensors}
    for slot in slots:
        assert np.array_equal(theirs[slot.name], weights[slot.layers[0]].dequantize()), weights[
            slot.layers[0]
        ].spec.name


WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
SLIM = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 16, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "settings", "mixes"),
    [
        ("llama", {**WIDE, "num_hidden_layers": 17, "num_key_value_heads": 1}, GGUF_MIXES),
        ("qwen2", {"num_hidden_layers": 9}, GGUF_MIXES),
        ("mixtral", {**WIDE, "intermediate_size": 32}, GGUF_MIXES),
        ("llama", {**SLIM, "num_hidden_layers": 80, "num_key_value_heads": 1}, ["Q2_K", "Q4_K_M", "Q4_0"]),
        ("phi3", {**WIDE, "num_hidden_layers": 5}, ["Q2_K_S", "Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_XS"]),
        ("qwen2_moe", {**WIDE, "num_experts": 2, "moe_intermediate_size": 256}, ["Q2_K", "Q3_K_M", "Q4_K_M"]),
    ],
)
def test_the_mixes_are_those_of_llama_quantize(family, settings, mixes, llama_cpp, library, tmp_path):
    model, description = described(save_source(tmp_path, family, **settings))
    tensors = (slot.arrange((), None, model.get_parameter) for slot in description.slots)
    write_gguf(path := tmp_path / "dense.gguf", description, "Q8_0", {}, tensors)
    importance = library.GGUFWriter(tmp_path / "imatrix.gguf", "imatrix")
    importance.add_array("imatrix.datasets", ["ones"])
    importance.add_uint32("imatrix.chunk_count", 1)
    importance.add_uint32("imatrix.chunk_size", 1)
    for slot in (slot for slot in description.slots if slot.layers):
        importance.add_tensor(f"{slot.name}.in_sum2", np.ones((len(slot.layers), slot.shape[-1]), np.float32))
        importance.add_tensor(f"{slot.name}.counts", np.ones((len(slot.layers), 1), np.float32))
    importance.write_header_to_file()
    importance.write_kv_data_to_file()
    importance.write_tensors_to_file()
    importance.close()
    for mix in mixes:
        ours = {slot.name: mixed_type(mix, slot, description).name for slot in description.slots if slot.layers}
        assert ours == llama_cpp.chosen_types(path, mix, tmp_path / "imatrix.gguf"), mix
