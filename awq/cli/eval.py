"""Measure how far quantized models' predictions are from the original's."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from awq.cli.arguments import add_kv_bits, add_max_kl, add_opening, at_least, opening_of, require_kl
from awq.support.messages import inert
from awq.support.sizes import size

if TYPE_CHECKING:
    from awq.evaluate import Evaluated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        metavar="DIR",
        nargs="+",
        help="a quantized model's folder or hub id, or a .gguf file; several give a table",
    )
    add("--reference", metavar="MODEL", required=True, help="the original model's folder or hub id")
    add("--text", metavar="FILE", required=True, help="text not used for calibration, in any form that --calib takes")
    add("--split", metavar="NAME", help="the part of a data set to read (default: train)")
    add("--text-column", metavar="NAME", help="the column to read (default: by its name and content)")
    add("--samples", metavar="N", type=at_least(1), default=16, help="(default: %(default)s)")
    add("--seq-len", metavar="N", type=at_least(2), default=1024, help="tokens in a sample (default: %(default)s)")
    add_kv_bits(parser)
    add_max_kl(parser)
    add_opening(parser, "the reference")
    add("--json", action="store_true", help="print one JSON object, or a list for several models")


def run(args: argparse.Namespace) -> int:
    from awq.evaluate import evaluate_all

    found = evaluate_all(
        args.models,
        args.reference,
        args.text,
        samples=args.samples,
        seq_len=args.seq_len,
        split=args.split,
        text_column=args.text_column,
        kv_bits=args.kv_bits,
        **opening_of(args),
    )
    if args.json:
        objects = list(map(_as_json, found))
        lines = [json.dumps(objects if len(found) > 1 else objects[0])]
    else:
        lines = _table(found) if len(found) > 1 else _figures(found[0])
    sys.stdout.write(inert("\n".join(lines)) + "\n")
    for each in found:
        require_kl(each.model, each.evaluation.kl, args.max_kl)
    return 0


def _as_json(found: "Evaluated") -> dict[str, object]:
    figures = {key: value for key, value in asdict(found.evaluation).items() if key != "samples"}
    return figures | {"model": found.model, "weight_bytes": found.weight_bytes}


def _figures(found: "Evaluated") -> list[str]:
    kl, top1, perplexity, reference = found.evaluation.spelled()
    return [
        f"KL from the reference  {kl} nats",
        f"Top-1 agreement        {top1}",
        f"Perplexity             {perplexity}, reference {reference}",
        f"Predicted tokens       {found.evaluation.tokens}",
        f"Weights                {size(found.weight_bytes)}",
    ]


def _table(found: "list[Evaluated]") -> list[str]:
    first = found[0].evaluation
    rows = [["Model", "Weights", "KL in nats", "KL less the first's", "Top-1 agreement", "Perplexity"]]
    for index, (model, weight_bytes, evaluation) in enumerate(found):
        (kl, top1, perplexity, _), above = evaluation.spelled(), evaluation.kl_above(first)
        difference = f"{evaluation.kl - first.kl:+.4f}" + (f" ({above[0]:+.4f} to {above[1]:+.4f})" if above else "")
        rows.append([model, size(weight_bytes), kl, difference if index else "", top1, perplexity])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, "", f"On {first.tokens} predicted tokens, the reference's perplexity is {first.spelled()[3]}."]
