"""A run's results as one JSON-ready object, and as a table."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch

from awq.bench.harness import SUM, Row
from awq.bench.spec import OURS, Settings
from awq.bench.timing import Roofline
from awq.errors import KernelError
from awq.ops.cpu_support import extension
from awq.ops.cuda_support import device_code
from awq.ops.diagnose import cpu_name
from awq.support.version import version

Report = dict[str, Any]


def machine(device: torch.device) -> Report:
    """What a figure was measured with."""
    found = {"awq": version(), "torch": torch.__version__}
    if device.type == "cuda":
        return found | {"device": torch.cuda.get_device_name(device), "card": _card(device)}
    return found | {"device": f"{cpu_name()}, {_instruction_set()}, {torch.get_num_threads()} threads"}


def build(settings: Settings, roofline: Roofline, results: Mapping[str, list[Row]]) -> Report:
    return machine(settings.device) | {
        "dtype": str(settings.dtype).removeprefix("torch."),
        "group_size": settings.group_size,
        "roofline": asdict(roofline),
        "ops": {
            name: [asdict(row) | {"roofline_share": row.roofline_share} for row in rows]
            for name, rows in results.items()
        },
    }


def sums(report: Report, op: str) -> list[dict[str, Any]]:
    return [row for row in report["ops"][op] if row["workload"] == SUM]


def table(report: Report) -> Iterator[str]:
    roofline = report["roofline"]
    yield f"{_heading(report)}; {report['dtype']}, group {report['group_size']}"
    yield f"Roofline: {roofline['bytes_per_second'] / 1e9:.0f} GB/s, {roofline['flops_per_second'] / 1e12:.3g} TFLOP/s"
    for op in report["ops"]:
        labels = dict.fromkeys(row["workload"] for row in report["ops"][op] if row["workload"] != SUM)
        yield f"\n{op}: microseconds for {' + '.join(labels)}"
        yield f"{'tokens':>6}  {'provider':<12}{'p10':>12}{'p50':>12}{'p90':>12}{'roofline':>10}{'awq / this':>12}"
        rows = sums(report, op)
        ours = {row["tokens"]: row["p50"] for row in rows if row["provider"] == OURS}
        for row in rows:
            yield f"{row['tokens']:>6}  {row['provider']:<12}" + _cells(row, ours.get(row["tokens"]))


def lines(report: Report) -> Iterator[str]:
    """The report of a whole-model benchmark, whose `rows` have named values."""
    yield _heading(report)
    yield from map(line, report["rows"])


def line(row: Report) -> str:
    return ", ".join(
        f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()
    )


def _heading(report: Report) -> str:
    """All that a reader needs to know of the machine, if the report is pasted into an issue."""
    card = f" ({report['card']})" if "card" in report else ""
    return f"{report['device']}{card}; awq {report['awq']}, torch {report['torch']}"


def _card(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    try:
        code = f"code for {device_code(torch.device('cuda', device.index or 0))}"
    except KernelError:  # the slow path was timed, and has warned
        code = "no kernels"
    return f"compute capability {card.major}.{card.minor}, {card.multi_processor_count} SMs, {code}"


def _instruction_set() -> str:
    try:
        return extension().instruction_set()
    except KernelError:  # the slow path was timed, and has warned
        return "no kernels"


def _cells(row: dict[str, Any], ours: float | None) -> str:
    if row["note"]:
        return f"  {row['note']}"
    times = "".join(f"{row[name]:>12.1f}" for name in ("p10", "p50", "p90"))
    share = f"{row['roofline_share']:.0%}" if row["roofline_share"] else ""
    ratio = f"{ours / row['p50']:.2f}" if ours and row["provider"] != OURS else ""
    return f"{times}{share:>10}{ratio:>12}".rstrip()
