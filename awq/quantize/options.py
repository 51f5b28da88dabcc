"""What a run is asked to do. This module imports no torch, so that a wrong option is refused at once."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from awq.errors import InputError
from awq.quant.choices import (
    AWQ,
    BITS,
    COMPRESSED_TENSORS,
    GGUF,
    GGUF_ALIASES,
    GGUF_MIXES,
    GPTQ,
    GROUP_SIZES,
    OUTPUT_FORMATS,
    PER_CHANNEL,
    SCHEMES,
    UNQUANTIZED,
    USUAL_MIX,
    W4A16,
)
from awq.support.messages import alternatives
from awq.support.sizes import parse_size


@dataclass(frozen=True)
class Effort:
    """How hard the solver tries."""

    name: str
    scales: bool = True  # search activation-aware scales
    rounds: bool = True  # if not, the scales are folded in and the weights stay dense
    grids: int = 16  # tried for each group of each output
    sweeps: int = 3  # of coordinate descent, after rounding
    refits: bool = True  # carry a quantized stream, and aim at the original's outputs from it
    weighs_outputs: bool = False  # by the gradients of the whole model's KL
    survey_tokens: int = 2**14  # to take those on; with more, they hardly change
    output_parts: int = 6  # with those, a layer's rows are rounded in so many parts, and each makes up for the earlier
    tunes: bool = False  # group scales and norms by gradient descent: in each block, and then in the whole model
    learns: bool = False  # the transforms of W4A8 and W4A4, in place of tuning
    writes: bool = False  # more calibration text than is given, with the model itself


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("fast", grids=4, sweeps=1, refits=False),
        Effort("default"),
        Effort("best", sweeps=4, weighs_outputs=True, output_parts=16, tunes=True, learns=True, writes=True),
    )
}
SCALES_ONLY = replace(EFFORTS["fast"], rounds=False)


class Budget(NamedTuple):
    """The most that a model's weight files may take."""

    amount: float
    is_per_weight: bool  # bits for each of the model's parameters; otherwise bytes in all

    @classmethod
    def parse(cls, size: str | int) -> "Budget":
        if match := re.fullmatch(r"\s*(\d{1,3}(?:\.\d+)?)\s*bpw\s*", str(size), re.IGNORECASE):
            return cls(float(match[1]), True)
        try:
            return cls(parse_size(size, "The size"), False)
        except InputError:
            raise InputError(f"The size must be such as 80MB, 7GB, 7.5GiB or 3.5bpw, not {size!r:.80}.") from None

    def in_bytes(self, parameters: int) -> int:
        return int(self.amount * parameters / 8 if self.is_per_weight else self.amount)


@dataclass(frozen=True)
class Options:
    """The options of `awq quantize`, and of `AutoAWQForCausalLM.quantize`."""

    scheme: str = W4A16
    group_size: int | None = None  # None: the largest that fits the model
    skipped: tuple[str, ...] = ()  # patterns of modules that stay unquantized
    format: str | None = None  # None: AWQ's if that can hold the result
    effort: str = "default"
    samples: int | None = None  # None: by the kind of device
    length: int = 512  # of a sample, in tokens
    scale_only: bool = False  # fold the scales in, and round nothing
    bits: int | None = None  # None: 4, or chosen for each layer if there is a size
    head_bits: int | None = None  # of the head and the embedding; None: unquantized, or chosen if there is a size
    size: str | int | None = None  # of the weight files, as `Budget.parse` reads it
    gguf_type: str | None = None  # None: the usual mix, or chosen for each tensor if there is a size
    tensor_parallel: int = 1  # the number of GPUs that vLLM must be able to split the result over

    def __post_init__(self) -> None:
        if self.group_size not in (None, PER_CHANNEL, *GROUP_SIZES):
            raise InputError(f"The group size must be 32, 64, 128, or -1 for per channel, not {self.group_size}.")
        choices_by_option: dict[str, tuple[object, ...]] = {
            "format": (None, *OUTPUT_FORMATS, GGUF),
            "scheme": tuple(SCHEMES),
            "bits": (None, *BITS),
            "head_bits": (None, *BITS, UNQUANTIZED),
        }
        for option, choices in choices_by_option.items():
            if (value := getattr(self, option)) not in choices or isinstance(value, float):
                offered = alternatives(filter(None, choices))
                raise InputError(f"The {option.replace('_', ' ')} must be {offered}, not {value!r:.80}.")
        if self.effort not in tuple(EFFORTS):
            raise InputError(f"The effort must be one of {', '.join(EFFORTS)}, not {self.effort!r}.")
        if self.format == GGUF or self.gguf_type is not None:
            self._check_gguf()
        if type(self.tensor_parallel) is not int or self.tensor_parallel < 1:
            raise InputError(f"The tensor-parallel size is a number of GPUs, not {self.tensor_parallel!r:.80}.")
        if self.tensor_parallel > 1 and (self.format == GGUF or self.scheme != W4A16):
            raise InputError("A tensor-parallel size is for vLLM, which doesn't run this format. Leave it out.")
        if self.budget and self.bits:
            raise InputError("A size chooses each layer's bits, so it can't be given with bits. Leave one out.")
        if self.scale_only and (self.budget or self.quantizes_ends):
            raise InputError("export_compatible leaves a plain model, so it takes no size or head bits. Leave it out.")
        if self.scheme != W4A16:
            self._check_scheme()
        elif self.format == AWQ and not self.is_standard:
            raise InputError(
                f"The {AWQ} format holds 4-bit layers and a 16-bit embedding only. "
                f"Leave the format out, or use {COMPRESSED_TENSORS} or {GPTQ}."
            )

    def adapted(self, effort: Effort) -> Effort:
        """Below 4 bits, and wherever the gradients are taken anyway, the default effort weighs outputs by them too."""
        if effort.weighs_outputs or not effort.refits:
            return effort
        if self.size is not None or self.quantizes_ends:
            return replace(effort, weighs_outputs=True)
        if (self.bits or 4) < 4:  # fewer sweeps and a shorter survey pay for part of the time, and lose next to nothing
            return replace(effort, weighs_outputs=True, sweeps=1, survey_tokens=2**13)
        return effort

    @property
    def budget(self) -> Budget | None:
        return None if self.size is None else Budget.parse(self.size)

    @property
    def mix(self) -> str | None:
        """llama.cpp's full name for the mix of a GGUF file's types, unless a budget chooses them."""
        if self.format != GGUF or self.size is not None:
            return None
        name = USUAL_MIX if self.gguf_type is None else str(self.gguf_type).upper()
        return GGUF_ALIASES.get(name, name)

    @property
    def quantizes_ends(self) -> bool:
        if self.head_bits is not None:
            return self.head_bits != UNQUANTIZED
        return self.size is not None or self.format == GGUF

    @property
    def is_standard(self) -> bool:
        """Whether the result has 4-bit layers and unquantized ends."""
        return self.bits in (None, 4) and self.size is None and not self.quantizes_ends

    def _check_gguf(self) -> None:
        if self.format != GGUF:
            raise InputError(f"A GGUF type needs the format {GGUF}. Give that, or leave the type out.")
        if self.size is not None and self.gguf_type is not None:
            raise InputError("A size chooses each tensor's type, so it can't be given with a GGUF type. Leave one out.")
        if self.mix not in (None, *GGUF_MIXES):
            raise InputError(f"The GGUF type must be {alternatives(GGUF_MIXES)}, not {self.gguf_type!r:.80}.")
        if self.bits or self.group_size or self.scheme != W4A16:
            raise InputError(
                "A GGUF file's types fix its bits, groups and scheme. Leave those out, and give --gguf-type or --size."
            )

    def _check_scheme(self) -> None:
        scheme = self.scheme
        if not self.is_standard:
            raise InputError(f"{scheme} has 4-bit layers and a 16-bit head. For other sizes, use the scheme {W4A16}.")
        if self.format not in (None, AWQ):
            raise InputError(
                f"{scheme} has a format of its own, and can't be written as {self.format}. Leave the format out."
            )
        if self.group_size not in (None, PER_CHANNEL):
            raise InputError(
                f"{scheme} has one scale per channel, not groups of {self.group_size}. Leave the size out."
            )
        if self.scale_only:
            raise InputError(
                f"export_compatible leaves a plain model, and {scheme} needs transforms as it runs. "
                f"Leave it out, or use the scheme {W4A16}."
            )
