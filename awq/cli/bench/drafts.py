"""Time a trained chat model with speculation and without."""

import argparse

from awq.cli.arguments import at_least
from awq.cli.bench.common import add_json, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a quantized model's folder or hub id")
    add("--draft", metavar="MODEL", help="a small model of the same family (default: prompt lookup)")
    add("--new-tokens", metavar="N", type=at_least(1), default=400, help="the most in an answer")
    add("--repeats", metavar="N", type=at_least(1), default=3, help="timings of each task, after one to warm up")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from awq.bench import drafts
    from awq.hf.devices import resolve_device

    return show(drafts.run(args.model, args.draft, args.new_tokens, args.repeats), resolve_device(None), args.json)
