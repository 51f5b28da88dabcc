"""Quantize a model to 4 bits and save it as an AWQ checkpoint."""

import argparse
import logging

from awq.cli.arguments import at_least
from awq.config import QuantConfig

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub id")
    add("out", metavar="OUT", help="the folder to create")
    add("--calib", metavar="FILE", help="plain text to calibrate on (default: the model writes its own)")
    add("--samples", metavar="N", type=at_least(1), help="calibration samples (default: 128 on a GPU, 32 on a CPU)")
    add("--seq-len", metavar="N", type=at_least(2), default=512, help="tokens in a sample (default: %(default)s)")
    add("--group-size", metavar="G", type=int, help="32, 64, 128, or -1 per channel (default: the largest that fits)")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--overwrite", action="store_true", help="replace a quantized model that is already in OUT")


def run(args: argparse.Namespace) -> int:
    settings = {"q_group_size": args.group_size}
    requested = QuantConfig.from_user(settings)

    from awq.models.output import Output

    output = Output(args.out, args.overwrite)

    from awq.auto import AutoAWQForCausalLM
    from awq.models import text
    from awq.models.devices import resolve_device
    from awq.quantize.pipeline import checkpoint_size, plan

    device = resolve_device(args.device)
    if args.calib is not None:
        text.check_file(args.calib)
    model = AutoAWQForCausalLM.from_pretrained(args.model)
    before = sum(parameter.nbytes for parameter in model.parameters())
    after = checkpoint_size(model.model, plan(model.model, requested))
    output.require_space(after)
    model.quantize(
        quant_config=settings,
        calib_data=args.calib,
        max_calib_samples=args.samples,
        max_calib_seq_len=args.seq_len,
        device=device,
    )
    model.save_quantized(args.out, overwrite=args.overwrite)
    logger.info("Saved %s. Its weights take %.1f MB, down from %.1f MB.", args.out, after / 1e6, before / 1e6)
    return 0
