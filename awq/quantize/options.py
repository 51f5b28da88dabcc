"""What a run is asked to do. This module imports no torch, so that a wrong option is refused at once."""

from dataclasses import dataclass, replace

from awq.errors import InputError
from awq.quant.choices import AWQ, GROUP_SIZES, OUTPUT_FORMATS, PER_CHANNEL, SCHEMES, W4A16


@dataclass(frozen=True)
class Effort:
    """How hard the solver tries."""

    name: str
    scales: bool = True  # search activation-aware scales
    rounds: bool = True  # if not, the scales are folded in and the weights stay dense
    grids: int = 16  # tried for each group of each output
    sweeps: int = 3  # of coordinate descent, after rounding
    refits: bool = True  # carry a quantized stream, and aim at the original's outputs from it
    weighs_outputs: bool = False  # by gradients through the original block
    tunes: bool = False  # group scales and norms, by gradient descent
    learns: bool = False  # the transforms of W4A8 and W4A4, in place of tuning
    written_share: float = 0.0  # samples that the model writes for each one given


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("fast", grids=4, sweeps=1, refits=False),
        Effort("default"),
        Effort("best", sweeps=4, weighs_outputs=True, tunes=True, learns=True, written_share=0.5),
    )
}
SCALES_ONLY = replace(EFFORTS["fast"], rounds=False)


@dataclass(frozen=True)
class Options:
    """The options of `awq quantize`, and of `AutoAWQForCausalLM.quantize`."""

    scheme: str = W4A16
    group_size: int | None = None  # None: the largest that fits the model
    skipped: tuple[str, ...] = ()  # patterns of modules that stay unquantized
    format: str = AWQ
    effort: str = "default"
    samples: int | None = None  # None: by the kind of device
    length: int = 512  # of a sample, in tokens
    scale_only: bool = False  # fold the scales in, and round nothing

    def __post_init__(self) -> None:
        if self.group_size not in (None, PER_CHANNEL, *GROUP_SIZES):
            raise InputError(f"The group size must be 32, 64, 128, or -1 for per channel, not {self.group_size}.")
        for option, choices in (("format", OUTPUT_FORMATS), ("scheme", tuple(SCHEMES))):
            if (value := getattr(self, option)) not in choices:
                raise InputError(f"The {option} must be {' or '.join(choices)}, not {value!r:.80}.")
        if self.effort not in tuple(EFFORTS):
            raise InputError(f"The effort must be one of {', '.join(EFFORTS)}, not {self.effort!r}.")
        if (scheme := self.scheme) == W4A16:
            return
        if self.format != AWQ:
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
