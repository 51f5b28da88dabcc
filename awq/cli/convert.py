"""Convert a quantized model to another format without loss, or back to 16 bits."""

import argparse

from awq.quant.choices import DENSE, OUTPUT_FORMATS
from awq.support.messages import get_logger
from awq.support.sizes import size

logger = get_logger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a quantized model's folder or hub id")
    add("out", metavar="OUT", help="the folder to create")
    add("--format", required=True, choices=[*OUTPUT_FORMATS, DENSE], help="the format to write")
    add("--revision", metavar="R", help="a branch, tag or commit of the hub's model")
    add("--overwrite", action="store_true", help="replace a quantized model that is already in OUT")


def run(args: argparse.Namespace) -> int:
    from awq.checkpoint.output import Output
    from awq.checkpoint.reader import Checkpoint

    output = Output(args.out, args.overwrite)
    source = Checkpoint(args.model, revision=args.revision)

    from awq.hf.export.convert import convert

    logger.info("Saved %s. Its weights take %s.", args.out, size(convert(source, output, args.format)))
    return 0
