"""Arguments and types that the commands share."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from awq.errors import AWQError
from awq.quant.choices import GGUF
from awq.quantize.options import Options


def add_kv_bits(parser: argparse.ArgumentParser) -> None:
    what = "quantize the cache of keys and values; 8 loses next to nothing, and 4 loses some quality"
    parser.add_argument("--kv-bits", type=int, choices=(8, 4), help=f"{what} (default: not quantized)")


def add_opening(parser: argparse.ArgumentParser, whose: str = "the hub's model") -> None:
    add = parser.add_argument
    add("--revision", metavar="R", help=f"a branch, tag or commit of {whose}")
    add("--trust-remote-code", action="store_true", help="run a model's own code, if transformers has none for it")


def opening_of(args: argparse.Namespace) -> dict[str, Any]:
    """`Checkpoint`'s options."""
    return {"revision": args.revision, "trust_remote_code": args.trust_remote_code}


def add_drafts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--draft", metavar="MODEL", help="a small model of the same family, to guess ahead (default: prompt lookup)")
    add("--draft-tokens", metavar="N", type=at_least(0), help="the most to guess at once; 0 for none (default: 15)")


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not value.strip().isdecimal() or int(value) < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, not {value!r}")
        return int(value)

    return parse


def add_max_kl(parser: argparse.ArgumentParser) -> None:
    nats = number("of nats, such as 0.05", lambda value: value >= 0)
    parser.add_argument("--max-kl", metavar="X", type=nats, help="fail if the KL divergence is above this")


def require_kl(name: str, kl: float, most: float | None) -> None:
    if most is not None and kl > most:
        raise AWQError(f"{name} has a KL divergence of {kl:.4g}, above the {most:g} that --max-kl allows.")


def number(rule: str, is_allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(value: str) -> float:
        with suppress(ValueError):
            if math.isfinite(float(value)) and is_allowed(float(value)):
                return float(value)
        raise argparse.ArgumentTypeError(f"must be a number {rule}, not {value!r}")

    return parse


def options_of(args: argparse.Namespace, usual_format: str | None = None) -> Options:
    """The options that a command has arguments for. A GGUF type implies its format."""
    given = {each.name: getattr(args, each.name) for each in fields(Options) if hasattr(args, each.name)}
    given["format"] = given.get("format") or (usual_format if given.get("gguf_type") is None else GGUF)
    return Options(length=args.seq_len, skipped=tuple(getattr(args, "ignore", ())), **given)
