"""Time `awq serve` over HTTP on a random model of a real one's shape, beside vLLM or llama.cpp."""

import argparse

from awq.bench.shapes import DEFAULT, MODELS
from awq.cli.arguments import at_least
from awq.cli.bench.common import add_json, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=MODELS, default=DEFAULT, help="the shape (default: %(default)s)")
    add(
        "--peers",
        choices=("vllm", "vllm-marlin", "vllm-awq", "llama.cpp"),
        nargs="+",
        default=[],
        help="(default: none)",
    )
    add("--clients", metavar="N", type=at_least(1), nargs="+", default=[1, 16, 64, 256], help="that ask at once")
    add("--requests", metavar="N", type=at_least(1), default=4, help="that each client sends, one after another")
    add("--prompt", metavar="N", type=at_least(8), default=512, help="tokens in a prompt, on average")
    add("--new-tokens", metavar="N", type=at_least(8), default=256, help="tokens in an answer, on average")
    add("--chat", metavar="N", type=at_least(0), default=4000, help="tokens in the chat of two turns; 0 for none")
    add("--sample", action="store_true", help="with temperature 0.6, top-k 50 and top-p 0.9 (default: greedy)")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from awq.bench import serve
    from awq.hf.devices import resolve_device

    device, lengths = resolve_device(None), (args.prompt, args.new_tokens, args.chat)
    load = serve.ClientLoad(MODELS[args.model], args.clients, args.requests, *lengths, args.sample)
    return show(serve.run(load, device, args.peers), device, args.json)
