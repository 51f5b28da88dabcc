"""The plain form of a 4-bit weight, which every disk format and kernel layout converts through."""

from dataclasses import dataclass

import torch
from torch import Tensor

from awq.errors import InputError

MAX_CODE = 15


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of N outputs by K inputs in G groups per row, with `w = (q - zeros) * scales`."""

    q: Tensor  # uint8 [N, K], 0 to MAX_CODE
    zeros: Tensor  # uint8 [N, G], 0 to MAX_CODE
    scales: Tensor  # floating point [N, G]

    def __post_init__(self) -> None:
        q, zeros, scales = self.q, self.zeros, self.scales
        if q.dtype != torch.uint8 or zeros.dtype != torch.uint8 or not scales.is_floating_point():
            raise InputError(
                "A quantized weight takes uint8 codes and zeros and floating-point scales, "
                f"not {q.dtype}, {zeros.dtype} and {scales.dtype}."
            )
        matrices = q.dim() == scales.dim() == 2 and q.numel() > 0 and scales.numel() > 0
        if not matrices or zeros.shape != scales.shape or len(q) != len(scales) or q.shape[1] % scales.shape[1]:
            raise InputError(
                "A quantized weight takes codes [N, K] and zeros and scales [N, G] with G dividing K, "
                f"not {list(q.shape)}, {list(zeros.shape)} and {list(scales.shape)}."
            )

    @property
    def out_features(self) -> int:
        return self.q.shape[0]

    @property
    def in_features(self) -> int:
        return self.q.shape[1]

    @property
    def group_size(self) -> int:
        """Inputs that share a scale; `in_features` for per-channel weights."""
        return self.in_features // self.scales.shape[1]

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return QuantizedWeight(self.q.to(device), self.zeros.to(device), self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense [N, K] weight, computed in fp32 and rounded once."""
        groups = self.q.reshape(self.out_features, -1, self.group_size).float()
        groups.sub_(self.zeros.unsqueeze(-1)).mul_(self.scales.unsqueeze(-1))
        return groups.flatten(1).to(dtype)

    @classmethod
    def random(
        cls, out_features: int, in_features: int, group_size: int, device: torch.device | str = "cpu", seed: int = 0
    ) -> "QuantizedWeight":
        """Uniform codes and zeros with fp16 scales, for self-checks and benchmarks."""
        generator = torch.Generator(device).manual_seed(seed)
        groups = (out_features, in_features // group_size)

        def codes(shape: tuple[int, int]) -> Tensor:
            return torch.randint(MAX_CODE + 1, shape, generator=generator, device=device, dtype=torch.uint8)

        scales = torch.rand(groups, generator=generator, device=device) * 0.004 + 0.001
        return cls(codes((out_features, in_features)), codes(groups), scales.half())
