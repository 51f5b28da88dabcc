"""Speed over the dense matmul, against the token count."""

from pathlib import Path

from awq.bench.report import Report, sums
from awq.bench.spec import OURS
from awq.errors import InputError

OP, BASELINE = "w4a16", "dense"
SUFFIXES = (".png", ".svg", ".pdf")
COLOURS = {OURS: "#0b62d6", BASELINE: "#444444", "humming": "#d9730d", "torch-int4": "#2e9e5b"}


def check_can_draw(path: Path) -> None:
    """Refuses before the long run, not after it."""
    if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"Can't write a plot to {path}. Name a {', '.join(SUFFIXES)} file in a folder that exists.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError("A plot needs matplotlib. Run `pip install matplotlib`.") from None


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in sums(report, OP) if row["p50"]]
    baseline = {row["tokens"]: row for row in rows if row["provider"] == BASELINE}
    if not baseline:
        raise InputError(f"A plot is relative to the {BASELINE} provider, which wasn't timed.")
    counts = sorted(baseline)

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    ceiling = [baseline[tokens]["p50"] / baseline[tokens]["floor"] for tokens in counts]
    axes.plot(counts, ceiling, ":", color="#888888", label="4-bit roofline")
    for name in dict.fromkeys(row["provider"] for row in rows):
        times = {row["tokens"]: row["p50"] for row in rows if row["provider"] == name and row["tokens"] in baseline}
        speeds = [baseline[tokens]["p50"] / times[tokens] for tokens in sorted(times)]
        axes.plot(sorted(times), speeds, ".-", color=COLOURS.get(name), label=name, lw=2.5 if name == OURS else 1.3)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [str(tokens) for tokens in counts])
    axes.set(xlabel="tokens", ylabel=f"speed over dense {report['dtype']}", ylim=(0, None))
    axes.set_title(f"W4A16 matmul on {report['device']}, group {report['group_size']}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Free some space, or name another file.") from error
