"""What the sampler is told about each row of logits."""

import struct
from typing import Any, NamedTuple

from torch import Tensor

ROW = struct.Struct("Q6f8i")  # `SamplingRow` in awq_common/sampling.h
ROW_WORDS = ROW.size // 4
MASK_BITS = 32
NO_TOKEN = -1


class SamplingRow(NamedTuple):
    """The steps apply in this order: penalties, mask, biases, temperature, top-k, top-p and min-p."""

    seed: int = 0  # with `text_length`, it decides the noise
    temperature: float = 0.0  # 0 for the best token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the whole text
    presence_penalty: float = 0.0  # on those after the prompt
    frequency_penalty: float = 0.0
    top_k: int = 0  # 0 for all; of equal scores, the lower tokens stay
    prompt_length: int = 0
    text_start: int = 0  # a virtual slot
    text_length: int = 0
    bias_start: int = 0  # its part of the biases, which names no token twice
    bias_end: int = 0
    mask: int = -1  # a row of the masks, or -1 for none
    unused: int = 0


class SamplingInputs(NamedTuple):
    """Contiguous tensors on the logits' device, all int32 but for the biases' values."""

    settings: Tensor  # [rows, ROW_WORDS]: each a SamplingRow, as ROW packs it
    text: Tensor  # [slots]: the texts' tokens, paged as a cache is
    pages: Tensor
    bias_tokens: Tensor
    bias_values: Tensor  # fp32
    masks: Tensor  # [masks, vocabulary / 32 rounded up]; a token whose bit isn't set is barred

    def fields(self) -> dict[str, Any]:
        """Those of both kernels' structs."""
        counts = {"text_slots": self.text, "page_count": self.pages, "biases": self.bias_tokens}
        counts |= {"mask_count": self.masks, "rows": self.settings}
        return self._asdict() | {name: tensor.shape[0] for name, tensor in counts.items()}
