"""Convert a quantized model to another format without rounding again, or back to 16 bits."""

import argparse

from awq.cli.arguments import add_opening, opening_of
from awq.quant.choices import DENSE, GGUF, OUTPUT_FORMATS, is_gguf
from awq.support.messages import get_logger
from awq.support.sizes import size

logger = get_logger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a quantized model's folder or hub id")
    add("out", metavar="OUT", help="the folder or .gguf file to create")
    add("--format", choices=[*OUTPUT_FORMATS, GGUF, DENSE], help="the format to write; needed unless OUT ends in .gguf")
    parser.set_defaults(misuse=parser.error)
    add_opening(parser)
    add("--overwrite", action="store_true", help="replace a quantized model that is already in OUT")


def run(args: argparse.Namespace) -> int:
    if args.format is None and not is_gguf(args.out):
        args.misuse("the following arguments are required: --format")
    written = _to_gguf(args) if args.format in (None, GGUF) else _to_folder(args)
    logger.info("Saved %s. Its weights take %s.", args.out, size(written))
    return 0


def _to_folder(args: argparse.Namespace) -> int:
    from awq.checkpoint.output import Output
    from awq.checkpoint.reader import Checkpoint

    output = Output(args.out, args.overwrite)
    source = Checkpoint(args.model, **opening_of(args))

    from awq.hf.export.convert import convert

    return convert(source, output, args.format)


def _to_gguf(args: argparse.Namespace) -> int:
    from awq.checkpoint.reader import Checkpoint
    from awq.gguf.convert import convert_to_gguf
    from awq.gguf.output import GgufOutput

    output = GgufOutput(args.out, args.overwrite)
    return convert_to_gguf(Checkpoint(args.model, **opening_of(args)), output)
