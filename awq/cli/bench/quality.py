"""Measure how far a trained model's predictions move, for each step of the method."""

import argparse
from itertools import chain

from awq.bench.steps import STEPS
from awq.cli.arguments import at_least, options_of
from awq.cli.bench.common import add_device, add_json, show
from awq.errors import InputError
from awq.quant.choices import GGUF, SCHEMES, W4A16
from awq.quantize.options import EFFORTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a dense model's folder or hub id")
    add("--text", metavar="FILE", required=True, help="its first 16 x 1,024 tokens are measured on")
    add("--calib", metavar="FILE", help="its start is calibrated on (default: the model writes its own)")
    add("--chat-model", metavar="MODEL", help="also measure on this model's answers to 16 questions")
    add("--steps", choices=STEPS, nargs="*", default=list(EFFORTS), help="(default: the three efforts)")
    add("--peers", metavar="FILE", nargs="+", default=[], help="also measure these GGUF files of the model")
    add("--kv-bits", type=int, choices=(8, 4), nargs="+", default=[], help="also measure with such a cache")
    add("--scheme", choices=SCHEMES, default=W4A16, help="as for awq quantize, like the next eight")
    add("--format", choices=[GGUF])
    add("--gguf-type", metavar="T")
    add("--size", metavar="S")
    add("--bits", metavar="B", type=int)
    add("--head-bits", metavar="B", type=int)
    add("--group-size", metavar="G", type=int)
    add("--samples", metavar="N", type=at_least(1), default=32)
    add("--seq-len", metavar="N", type=at_least(2), default=512)
    add_device(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from awq.bench import quality
    from awq.corpus import Corpus
    from awq.hf.devices import resolve_device

    options = options_of(args)
    if "nearest" in args.steps and (options.size or options.quantizes_ends):
        raise InputError("The step nearest rounds the blocks alone, to one width. Leave out the other sizes.")
    device, calib = resolve_device(args.device), None if args.calib is None else Corpus(args.calib)
    judge = quality.Judge(args.model, Corpus(args.text), args.chat_model, device)
    rows = chain(quality.run(judge, calib, args.steps, options, args.kv_bits), map(judge.of_peer, args.peers))
    return show(rows, device, args.json)
