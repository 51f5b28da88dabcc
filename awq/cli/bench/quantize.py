"""Measure the time and memory of `awq quantize`, on some blocks of a random model of a real one's shape."""

import argparse
from dataclasses import replace

from awq.bench.shapes import DEFAULT, MODELS
from awq.cli.arguments import at_least, options_of
from awq.cli.bench.common import add_device, add_json, show
from awq.quant.choices import SCHEMES, W4A16
from awq.quantize.options import EFFORTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=MODELS, default=DEFAULT, help="the shape (default: %(default)s)")
    add("--layers", metavar="N", type=at_least(1), nargs="+", default=[3], help="the blocks of each run's model")
    add("--effort", choices=EFFORTS, default="default", help="as for awq quantize, like the next five")
    add("--scheme", choices=SCHEMES, default=W4A16)
    add("--size", metavar="S")
    add("--bits", metavar="B", type=int)
    add("--samples", metavar="N", type=at_least(1))
    add("--seq-len", metavar="N", type=at_least(2), default=512)
    add("--cap", metavar="GB", type=at_least(1), help="the GPU memory that torch may take")
    add_device(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from awq.bench import quantize
    from awq.hf.devices import resolve_device

    options = options_of(args)
    device, shapes = resolve_device(args.device), (replace(MODELS[args.model], layers=count) for count in args.layers)
    return show((quantize.run(shape, options, device, args.cap) for shape in shapes), device, args.json)
