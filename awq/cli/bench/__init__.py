"""Time awq's kernels beside their peers, on this machine."""

import argparse
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

from awq.bench import shapes
from awq.cli.arguments import at_least
from awq.cli.bench.common import add_device, measuring_on, print_result
from awq.errors import InputError
from awq.quant.choices import BITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "ops",
        metavar="OP",
        nargs="*",
        help="such as w4a16 (the default) or decode-attention; a wrong name lists them all",
    )
    source = parser.add_mutually_exclusive_group().add_argument
    source("--model", default=shapes.DEFAULT, help="a config.json, its folder, or a preset (default: %(default)s)")
    source("--shape", metavar="KxN", type=_shape, nargs="+", help="inputs x outputs of each matmul")
    add("--tokens", metavar="N", type=at_least(1), nargs="+", help="(default: a range that suits the device)")
    add("--bits", metavar="B", type=int, choices=BITS, nargs="+", default=[4], help="of the weights (default: 4)")
    add("--group-size", metavar="G", type=int, choices=(32, 64, 128, -1), default=128, help="(default: %(default)s)")
    add("--dtype", help="float16, bfloat16 or float32 (default: float16 on a GPU, float32 on a CPU)")
    add_device(parser)
    add("--providers", metavar="NAME", nargs="+", default=(), help="time only these (default: all)")
    add("--json", action="store_true", help="print one JSON object, which has each shape's times too")
    add("--plot", metavar="FILE", type=Path, help="draw w4a16's speed into a .png, .svg or .pdf file")


def run(args: argparse.Namespace) -> int:
    import torch

    from awq.bench import attention, elementwise, experts, harness, integer, plot, report, w4a16
    from awq.bench.spec import OURS, Settings
    from awq.bench.timing import Roofline
    from awq.hf.devices import resolve_device, resolve_dtype, running_dtype

    device = resolve_device(args.device)
    dtype = resolve_dtype(args.dtype) or running_dtype(torch.float16, device)
    settings = Settings(device, dtype, tuple(args.shape or shapes.of_model(args.model)), args.group_size)
    names = list(dict.fromkeys(args.ops or ["w4a16"]))
    ops = w4a16.OPS | integer.OPS | attention.OPS | elementwise.OPS | experts.OPS
    offered = {name: op for name, op in ops.items() if device.type in op.tokens}
    if unknown := [name for name in names if name not in offered]:
        choices = "; ".join(f"{name} ({op.purpose})" for name, op in offered.items())
        raise InputError(f"There is no benchmark {unknown[0]!r} on {device.type}. Use {choices}.")
    if set(args.bits) != {settings.bits} and (fixed := [name for name in names if name not in w4a16.OPS | experts.OPS]):
        raise InputError(f"{fixed[0]} has no choice of --bits. Time it on its own.")
    if args.plot:
        if plot.OP not in names or settings.bits not in args.bits:
            raise InputError(f"--plot draws {plot.OP} with {settings.bits} bits. Add it to the ops.")
        plot.check_can_draw(args.plot)

    results = {}
    with measuring_on(device):
        roofline = Roofline.measure(device, dtype)
        for name, bits in product(names, dict.fromkeys(args.bits)):
            tokens = sorted(set(args.tokens or ops[name].tokens[device.type]))
            rows = harness.run(ops[name], replace(settings, bits=bits), tokens, roofline, args.providers)
            results[name if bits == settings.bits else f"{name}, {bits} bits"] = rows
    result = report.build(settings, roofline, results)
    print_result(result, report.table(result), args.json)
    if args.plot:
        plot.draw(result, args.plot)
    return int(any(row.note for rows in results.values() for row in rows if row.provider == OURS))


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"write a shape as INPUTSxOUTPUTS, such as 4096x14336, not {text!r}")
    return int(match[1]), int(match[2])
