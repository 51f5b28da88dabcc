"""How hard the quantizer tries. docs/quality.md says what each step costs and gains."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    scales: bool = True  # search activation-aware scales
    grids: int = 16  # tried for each group of each output
    sweeps: int = 3  # of coordinate descent, after rounding
    refits: bool = True  # carry a quantized stream, and aim at the original's outputs from it
    weighs_outputs: bool = False  # by gradients through the original block
    tunes: bool = False  # steps and norms, by gradient descent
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
