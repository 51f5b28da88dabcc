"""Arguments and types that the commands share."""

import argparse
from collections.abc import Callable


def add_kv_bits(parser: argparse.ArgumentParser) -> None:
    what = "quantize the cache of keys and values; 8 loses next to nothing, and 4 loses some quality"
    parser.add_argument("--kv-bits", type=int, choices=(8, 4), help=f"{what} (default: not quantized)")


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not value.strip().isdecimal() or int(value) < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, not {value!r}")
        return int(value)

    return parse
