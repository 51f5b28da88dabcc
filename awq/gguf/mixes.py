"""The type of each tensor in llama.cpp's named mixes, as its quantizer chooses with an importance matrix."""

import re

from awq.gguf.description import Description
from awq.gguf.slots import EMBEDDING, HEAD, Slot
from awq.quant.blocks import SUPER_BLOCK, TYPES, BlockSpec

# For rows that super-blocks don't divide.
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
END_TYPES = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 5: "Q5_K", 6: "Q6_K", 8: "Q8_0"}  # by --head-bits
MIXTRAL_EXPERTS = 8  # beside so many, attention is a small part of a model, and gets more bits
LARGE_BLOCKS = 80  # a model of 70B parameters


def fitted(name: str, slot: Slot) -> BlockSpec:
    return TYPES[FALLBACKS.get(name, name) if slot.shape[-1] % SUPER_BLOCK else name]


def mixed_type(mix: str, slot: Slot, model: Description) -> BlockSpec:
    usual, has_mixtral_experts = re.sub("_[SML]$", "", mix), model.setting("expert_count") == MIXTRAL_EXPERTS
    is_tied = not any(each.role == HEAD for each in model.slots)
    if slot.role == HEAD or (slot.role == EMBEDDING and is_tied):
        name = "Q8_0" if usual == "Q8_0" or slot.shape[-1] % TYPES[usual].block_size else "Q6_K"
    elif slot.role in ("attn_k", "attn_v") and has_mixtral_experts:
        name = "Q8_0"
    elif slot.role in ("attn_v", "attn_qkv"):
        name = _value_type(mix, usual, slot.block or 0, model)
    elif slot.role == "attn_output" and has_mixtral_experts:
        gets_more = mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
        name = "Q5_K" if gets_more else usual
    elif slot.role == "attn_output":
        name = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix, usual)
    elif slot.role.startswith("ffn_down"):
        name = _down_type(mix, usual, slot.block or 0, model.setting("block_count"))
    else:
        name = usual
    return fitted(name, slot)


def _value_type(mix: str, usual: str, index: int, model: Description) -> str:
    blocks, heads = model.setting("block_count"), model.setting("attention.head_count")
    sharing = heads // model.setting("attention.head_count_kv", heads)  # the more heads share values, the smaller those
    rules = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if index < 2 else "Q4_K", "Q3_K_L": "Q5_K"}
    if sharing >= 4:
        rules |= {"Q2_K": "Q4_K", "Q2_K_S": "Q4_K", "IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
    if _is_favoured(index, blocks):
        rules |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    if index < 4:
        rules["Q4_K_S"] = "Q5_K"
    name = rules.get(mix, usual)
    is_large = blocks == LARGE_BLOCKS and (
        model.architecture == "qwen2" or (model.architecture == "llama" and sharing > 1)
    )
    return "Q5_K" if is_large and name in ("Q3_K", "Q4_K") else name


def _down_type(mix: str, usual: str, index: int, blocks: int) -> str:
    rules = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if index < blocks // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
    if _is_favoured(index, blocks):
        rules |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    if index < blocks // 8:
        rules |= {"Q2_K_S": "Q4_K", "Q4_K_S": "Q5_K", "Q4_0": "Q4_1", "Q5_0": "Q5_1"}
    return rules.get(mix, usual)


def _is_favoured(index: int, blocks: int) -> bool:
    """The first and the last eighth of the blocks, and every third one between."""
    return not blocks // 8 <= index < 7 * blocks // 8 or (index - blocks // 8) % 3 == 2
