"""Time `generate` on the CPU beside llama.cpp, on a random model of a real one's shape."""

import argparse

from awq.bench.shapes import MODELS
from awq.cli.arguments import at_least
from awq.cli.bench.common import add_json, show
from awq.quant.choices import BITS, UNQUANTIZED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    llamas = [name for name, shape in MODELS.items() if shape.model_type == "llama"]
    add("--model", choices=llamas, default="llama-3.2-1b", help="the shape (default: %(default)s)")
    add(
        "--types", choices=("Q4_0", "Q4_1", "Q4_K_M", "IQ4_XS"), nargs="+", default=["Q4_0"], help="llama.cpp's formats"
    )
    add("--head-bits", type=int, choices=(*BITS, UNQUANTIZED), default=6, help="of awq's head (default: %(default)s)")
    add("--prompt", metavar="N", type=at_least(1), default=256, help="tokens in the prompt")
    add("--new-tokens", metavar="N", type=at_least(1), default=32, help="tokens to decode after it")
    add("--repeats", metavar="N", type=at_least(1), default=3, help="timings of each provider, in turns")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from awq.bench import llama_cpp
    from awq.hf.devices import CPU

    return show(
        llama_cpp.run(MODELS[args.model], args.types, args.head_bits, args.prompt, args.new_tokens, args.repeats),
        CPU,
        args.json,
    )
