"""What the benchmarks share: some arguments, and how they print."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from awq.support.messages import get_logger, inert

if TYPE_CHECKING:
    import torch

logger = get_logger(__name__)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the figures in `rows`")


@contextmanager
def measuring_on(device: "torch.device") -> Iterator[None]:
    """Make the device the current one, and keep what peers print out of the results."""
    import torch

    with torch.cuda.device(device.index if device.type == "cuda" else -1), redirect_stdout(sys.stderr):
        yield


def print_result(result: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    sys.stdout.write((json.dumps(result) if as_json else inert("\n".join(lines))) + "\n")


def show(rows: Iterable[dict[str, Any]], device: "torch.device", as_json: bool) -> int:
    """Measure the rows, and print them."""
    from awq.bench import report

    with measuring_on(device):
        result: dict[str, Any] = report.machine(device) | {"rows": []}
        for row in rows:
            logger.info("Measured %s.", report.line(row))  # a run takes minutes, and may be stopped
            result["rows"].append(row)
    print_result(result, report.lines(result), as_json)
    return 0
