"""The steps of the method, each of which adds to the one before. This module imports no torch."""

from dataclasses import replace

from awq.quantize.options import EFFORTS

FAST, DEFAULT, BEST = EFFORTS.values()
STEPS = {
    "nearest": None,
    "gptq": replace(FAST, scales=False, grids=1),
    "scales": replace(FAST, grids=1),
    "fast": FAST,
    "search": replace(DEFAULT, refits=False),
    "default": DEFAULT,
    "weighed": replace(BEST, tunes=False, learns=False, writes=False),
    "tuned": replace(BEST, writes=False),  # for W4A8 and W4A4, that is learning the transforms
    "best": BEST,
}
