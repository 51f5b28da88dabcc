"""Serve a quantized model over OpenAI's HTTP API."""

import argparse
import os
from importlib.util import find_spec

from awq.cli.arguments import add_drafts, add_kv_bits, add_opening, at_least, opening_of
from awq.errors import InputError
from awq.serve.settings import HttpSettings, ModelSettings

PACKAGES = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a model's folder or hub id")
    add("--host", default="127.0.0.1", help="any but a loopback address needs an API key (default: %(default)s)")
    add("--port", type=at_least(0), default=8000, help="0 for any that is free (default: %(default)s)")
    add("--name", help="by which requests ask for the model (default: DIR)")
    add("--api-key", metavar="KEY", help="that clients must send; AWQ_API_KEY keeps it out of the list of processes")
    add("--allow-origin", metavar="URL", action="append", default=[], help="a web page that may use the server")
    add("--allow-host", metavar="NAME", action="append", default=[], help="another name for it, such as a proxy's")
    add("--adapter", metavar="NAME=DIR", action="append", default=[], help="a LoRA adapter, served as the model NAME")
    add_drafts(parser)
    add_kv_bits(parser)
    add_opening(parser)
    add("--cache-tokens", metavar="N", type=at_least(64), help="the cache's size (default: what free memory allows)")
    add("--max-sequences", metavar="N", type=at_least(1), default=256, help="answers at once (default: %(default)s)")
    add("--max-queue", metavar="N", type=at_least(0), default=1024, help="answers that may wait (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if missing := [package for package in PACKAGES if find_spec(package) is None]:
        raise InputError(f"`awq serve` needs the package {missing[0]}. Install awq with its extra, as `awq[serve]`.")
    name, adapters = args.name or args.model, dict(_adapter(each) for each in args.adapter)
    if len({name, *adapters}) != 1 + len(args.adapter):
        raise InputError("The model and its adapters need names that differ. Change --name or --adapter.")
    key = os.environ.get("AWQ_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise InputError("The API key is empty, or has characters that a header can't carry. Use letters and digits.")
    hosts = tuple(host.lower() for host in args.allow_host)
    origins = tuple(origin.lower().rstrip("/") for origin in args.allow_origin)
    if unsound := [origin for origin in origins if "://" not in origin]:
        raise InputError(f"{unsound[0]!r} isn't an origin. Give --allow-origin one such as http://localhost:3000.")

    from awq.serve.server import serve

    sizes = (args.kv_bits, args.cache_tokens, args.max_sequences)
    model = ModelSettings(args.model, name, adapters, args.draft, args.draft_tokens, *sizes, opening_of(args))
    serve(model, HttpSettings(args.host, args.port, key, hosts, origins, args.max_queue))
    return 0


def _adapter(argument: str) -> tuple[str, str]:
    name, _, folder = argument.partition("=")
    if not (name and folder):
        raise InputError(f"--adapter takes a name and a folder, such as tuned=./adapter, not {argument!r}.")
    return name, folder
