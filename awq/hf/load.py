"""Loading: fill a skeleton from a checkpoint, one layer at a time, straight onto each part's device."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from awq.checkpoint.files import OVERFLOWS_FLOAT16
from awq.checkpoint.reader import Checkpoint
from awq.hf import placement
from awq.hf.devices import CPU, running_dtype
from awq.hf.ends import embedding_scale, find_ends
from awq.hf.placement import DISK, DeviceMap, MaxMemory
from awq.hf.skeleton import build_skeleton, parse_config
from awq.hf.tree import replace
from awq.hf.weights import Weights
from awq.modules.narrow import NarrowEmbedding, NarrowLinear
from awq.modules.packed import PackedModule

MAX_READ_CARRIED = 2**24  # bytes


def load_model(
    checkpoint: Checkpoint,
    device_map: DeviceMap,
    dtype: torch.dtype | Literal["stored", "fastest"],
    *,
    max_memory: MaxMemory = None,
    **skeleton_options: Any,
) -> PreTrainedModel:
    """The model, dense or quantized. It is frozen, so that a plain call keeps no activations.

    Its `disk_names` lead back to the checkpoint's names for its tensors, and `carried_tensors` are those that it lacks.
    """
    device = placement.first_device(device_map, max_memory)
    checkpoint.quant_config()  # a format or a model that awq doesn't know is refused before its weights are fetched
    if skeleton_options.get("config") is None:
        parse_config(checkpoint)
    is_fastest = dtype == "fastest"
    if isinstance(dtype, str):
        stored = checkpoint.stored_dtype()
        dtype = stored if dtype == "stored" else running_dtype(stored, device, OVERFLOWS_FLOAT16 in checkpoint.config)
    model = build_skeleton(checkpoint, dtype, **skeleton_options)
    _fill(model, checkpoint, device_map, max_memory)
    for layer in model.modules():
        if isinstance(layer, PackedModule):
            layer.may_round_inputs = is_fastest
    return model


def _fill(model: Any, checkpoint: Checkpoint, device_map: DeviceMap, max_memory: MaxMemory) -> None:
    weights = Weights(checkpoint, model)
    places = placement.plan(model, weights, device_map, max_memory)
    device = placement.first_device(device_map, max_memory)

    def device_of(name: str) -> torch.device | str | None:
        place = places.get(placement.enclosing(name, places), device)
        return None if place == DISK else place

    is_on_cpu = places == {"": CPU}
    narrow = _widenable_ends(model) if is_on_cpu and weights.layers and model.dtype == torch.float32 else []
    narrow = [name for name in narrow if name not in weights.layers and name != weights.tied_head]
    # An unquantized model stays mapped, so that one larger than the host's memory can still be quantized.
    weights.fill(model, "", device_of, as_stored=[f"{name}.weight" for name in narrow], mapped=not weights.layers)
    _keep_narrow(model, narrow)
    if "" not in places:
        placement.connect(model, weights, places, device)
        model.hf_device_map = {name: _accelerate_spelling(place) for name, place in places.items()}
    model.disk_names, model.carried_tensors = weights.names, _held(weights)
    model.eval()


def _held(weights: Weights) -> dict[str, torch.Tensor]:
    """The files may be replaced before the model is saved. A mapping outlasts that too, and takes no memory."""
    files: dict[Path, torch.Tensor] = {}
    is_small = weights.carried_bytes <= MAX_READ_CARRIED
    return {name: tensor.read() if is_small else tensor.mapped(files) for name, tensor in weights.carried.items()}


def _accelerate_spelling(place: placement.Place) -> int | str:
    return place.index if isinstance(place, torch.device) and place.type == "cuda" else str(place)


def _widenable_ends(model: PreTrainedModel) -> list[str]:
    """The names of the embedding and the head, if both are plain enough to be widened as they are used."""
    embedding, head, _ = find_ends(model)
    return [embedding, head] if embedding and head else []


def _keep_narrow(model: PreTrainedModel, ends: list[str]) -> None:
    """Have those ends that were read in 16 bits compute in fp32."""
    for name in ends:
        end: Any = model.get_submodule(name)
        if end.weight.dtype == torch.float32:
            continue
        if isinstance(end, nn.Linear):
            replace(model, name, NarrowLinear(end.weight, end.bias))
            continue
        scale = torch.tensor(embedding_scale(end), dtype=torch.float32)
        parent, _, attribute = name.rpartition(".")
        delattr(model.get_submodule(parent), attribute)  # so it goes last: `model.dtype` is the first parameter's
        replace(model, name, NarrowEmbedding(end.weight, end.padding_idx, scale))
    if ends and model.dtype != torch.float32:  # its blocks have no parameter left
        model.float()
