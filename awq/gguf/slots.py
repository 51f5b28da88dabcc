"""The tensors of a model's GGUF file, and how each is made from the model's own."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.errors import InputError
from awq.gguf.families import TRUNK, WITH_VISION, GgufFamily, undescribed
from awq.hf.experts import ExpertGroup, find_experts
from awq.hf.stacking import FUSED_DOWN, FUSED_GATE_UP
from awq.hf.tree import is_within

EMBEDDING, HEAD = "token_embd", "output"
ROUTERS = ("ffn_gate_inp", "ffn_gate_inp_shexp")


@dataclass(frozen=True)
class Slot:
    """One tensor of the file. A block's experts are stacked in one for each of gate, up and down."""

    name: str
    role: str
    block: int | None
    shape: tuple[int, ...]  # [N, K] for a layer, as for torch
    dtype: torch.dtype  # if it isn't quantized
    keys: tuple[str, ...]  # the model's parameters that hold it
    layers: tuple[str, ...] = ()  # the same as layers, if it can be quantized
    half: int | None = None  # of the rows, where gate and up share a parameter
    is_transposed: bool = False
    heads: int | None = None  # if each one's two halves of rows are to be interleaved
    offset: float = 0.0

    def arrange(
        self, quantized: Container[str], read_packed: Callable[[str], Tensor], read: Callable[[str], Tensor]
    ) -> Tensor:
        """The tensor for the file, from the rows of bytes of `quantized` layers, or else from the parameters."""
        if any(are_packed := [layer in quantized for layer in self.layers]):
            if not all(are_packed):
                raise InputError(
                    f"GGUF keeps all experts in one tensor, and only some like {self.layers[0]} are quantized."
                )
            tensor = torch.stack(list(map(read_packed, self.layers))).view(*self.shape[:-1], -1)
        else:
            tensor = torch.stack([self._own_part(read(key)) for key in self.keys]).to(self.dtype).reshape(self.shape)
            tensor = tensor + self.offset if self.offset else tensor
        return tensor if self.heads is None else _swapped(tensor, self.heads, 2, -1)

    def restore(self, tensor: Tensor, parameter: Callable[[str], Tensor]) -> None:
        """Copy the file's values into the model's parameters."""
        tensor = tensor if self.heads is None else _swapped(tensor, self.heads, -1, 2)
        for key, values in zip(self.keys, (tensor - self.offset).chunk(len(self.keys)), strict=True):
            part = self._own_part(parameter(key).detach())
            part.copy_(values.reshape(part.shape))

    def _own_part(self, parameter: Tensor) -> Tensor:
        parameter = parameter.mT if self.is_transposed else parameter
        return parameter if self.half is None else parameter.chunk(2, -2)[self.half]


def find_slots(model: PreTrainedModel, family: GgufFamily) -> list[Slot]:
    """The embedding first, then the rest of the trunk, then the blocks. The model may be a skeleton."""
    names: dict[Any, str] = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    trunk = text_model(model)
    modules = [(embedding, EMBEDDING)] + [
        (m, TRUNK[n]) for n, m in trunk.named_children() if n in TRUNK and m is not embedding
    ]
    is_tied = head.weight is embedding.weight
    if family.ties not in (None, is_tied):
        raise undescribed(
            f"a {family.architecture} model whose head is {'' if is_tied else 'not '}tied to its embedding"
        )
    modules += [] if is_tied else [(head, HEAD)]
    slots = [
        slot for module, role in modules for slot in _module_slots(names[module], module, role, None, family, model)
    ]
    blocks = next(child for child in trunk.children() if isinstance(child, nn.ModuleList))
    for index, block in enumerate(blocks):
        for name, module in block.named_modules():
            if name in family.roles:
                slots += _module_slots(names[module], module, family.roles[name], index, family, model)
        for group in find_experts(block):
            slots += _expert_slots(names[block], block, group, index)

    placed = {key for slot in slots for key in slot.keys}
    for key, _ in model.named_parameters():
        is_vision = model.config.model_type in WITH_VISION and not is_within(key, names[trunk])
        if key not in placed and not is_vision:
            raise undescribed(f"a {family.architecture} model that has {key}")
    return slots


def text_model(model: PreTrainedModel) -> nn.Module:
    """The module that holds the embedding and the blocks."""
    embedding = model.get_input_embeddings()
    return next(module for module in model.modules() if any(child is embedding for child in module.children()))


def _module_slots(
    name: str, module: nn.Module, role: str, block: int | None, family: GgufFamily, model: PreTrainedModel
) -> Iterator[Slot]:
    config = model.config.get_text_config()
    counts = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"} if family.interleaves else {}
    for kind in ("weight", "bias") if role in family.biases else ("weight",):
        if (parameter := getattr(module, kind, None)) is None:
            continue
        is_matrix = parameter.dim() == 2 and role not in ROUTERS  # llama.cpp takes all else in fp32 only
        is_transposed = is_matrix and isinstance(module, Conv1D)
        shape = tuple(parameter.shape[:: -1 if is_transposed else 1])
        yield Slot(
            f"{role}.{kind}" if block is None else f"blk.{block}.{role}.{kind}",
            role,
            block,
            shape[1:] if role == "ffn_gate_inp_shexp" else shape,
            parameter.dtype if is_matrix else torch.float32,
            (f"{name}.{kind}",),
            (name,) if is_matrix and role != "position_embd" else (),
            is_transposed=is_transposed,
            heads=getattr(config, counts[role]) if role in counts else None,
            offset=family.norm_offset if role.endswith("norm") else 0.0,
        )


def _expert_slots(prefix: str, block: nn.Module, group: ExpertGroup, index: int) -> Iterator[Slot]:
    for position, (kind, weight) in enumerate(zip(("gate", "up", "down"), group.weights(block, 0), strict=True)):
        role, layers = f"ffn_{kind}_exps", tuple(f"{prefix}.{group.names(e)[position]}" for e in range(group.count))
        if group.stacking:
            keys: tuple[str, ...] = (f"{prefix}.{group.module}.{FUSED_DOWN if kind == 'down' else FUSED_GATE_UP}",)
        else:
            keys = tuple(f"{layer}.weight" for layer in layers)
        half = position if group.stacking and kind != "down" else None
        yield Slot(
            f"blk.{index}.{role}.weight", role, index, (group.count, *weight.shape), weight.dtype, keys, layers, half
        )


def _swapped(rows: Tensor, heads: int, *sides: int) -> Tensor:
    """Each head's rows, read as a table with these sides, and transposed."""
    return rows.unflatten(0, (heads, *sides)).transpose(1, 2).flatten(0, 2)
