"""Time `generate` on a random model of a real one's shape, beside vLLM or transformers."""

import argparse

from awq.bench.shapes import DEFAULT, MODELS
from awq.cli.arguments import at_least
from awq.cli.bench.common import add_device, add_json, show
from awq.quant.choices import BITS, SCHEMES, UNQUANTIZED, W4A16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=MODELS, default=DEFAULT, help="the shape (default: %(default)s)")
    add("--scheme", choices=SCHEMES, nargs="+", default=[W4A16], help="each is timed in turn")
    add(
        "--peers",
        choices=("vllm", "vllm-marlin", "vllm-awq", "transformers"),
        nargs="+",
        default=[],
        help="(default: none)",
    )
    add("--head-bits", type=int, choices=(*BITS, UNQUANTIZED), default=UNQUANTIZED, help="(default: %(default)s)")
    add("--batch", metavar="N", type=at_least(1), nargs="+", default=[1, 16], help="sequences to decode at once")
    add("--context", metavar="N", type=at_least(1), default=512, help="tokens in each prompt, when decoding")
    add("--new-tokens", metavar="N", type=at_least(2), default=256, help="tokens to decode")
    add("--prefill", metavar="N", type=at_least(1), default=2048, help="tokens in the long prompt")
    add("--sample", action="store_true", help="with temperature 0.6, top-k 50 and top-p 0.9 (default: greedy)")
    add("--repeats", metavar="N", type=at_least(1), default=3, help="timings of each case, after one to warm up")
    add_device(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from awq.bench import generate
    from awq.hf.devices import resolve_device

    device, lengths = resolve_device(args.device), (args.context, args.new_tokens, args.prefill)
    traffic = generate.Traffic(MODELS[args.model], args.batch, *lengths, args.repeats, args.sample)
    return show(generate.run(traffic, device, args.scheme, args.peers, args.head_bits), device, args.json)
