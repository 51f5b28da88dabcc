#!/usr/bin/env python3
"""Keeps the manual's tables in step with the benchmarks.

    python scripts/figures.py measure RUN...   run those benchmarks here, and keep their JSON in docs/figures
    python scripts/figures.py write            fill each `<!-- figure: NAME -->` of the README and the manual, and plot

The quality runs read wikitext2-valid.txt and wikitext2-test.txt from the working directory, and the peers' runs
llama.cpp's own files, named as `GGUF_SIZES` says. The drafts' runs read SmolLM2-360M-Instruct, quantized, there too.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "docs" / "figures"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
MARKED = re.compile(r"(<!-- figure: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Row = dict[str, Any]

_MEASURED = "quality HuggingFaceTB/SmolLM2-135M --text wikitext2-test.txt"
_QUALITY = f"{_MEASURED} --chat-model HuggingFaceTB/SmolLM2-135M-Instruct"
_CALIBRATED = f"{_QUALITY} --calib wikitext2-valid.txt"
_ATTENTION = "decode-attention batch-decode-attention kv8-attention kv4-attention prefill-attention mixed-attention"
_EXPERTS = "qwen3-experts mixtral-experts --dtype bfloat16"
_WIDTHS = "w4a16 --bits 2 3 4 5 6 8"
_SHORT_REQUESTS = "--requests 2 --prompt 64 --new-tokens 64 --chat 0"
PROVIDERS = {"vllm": "vLLM with Machete", "vllm-marlin": "vLLM with Marlin", "llama.cpp": "`llama-server`, Q4_0"}
MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M",
    "gpt2": "openai-community/gpt2",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
_ON = {name: f"quality {model} --text wikitext2-test.txt" for name, model in MODELS.items()}
GGUF_SIZES: dict[str, dict[str, float]] = {  # the megabytes of llama.cpp's own files, MODEL-TYPE.gguf, rounded down
    "135m": {"Q2_K": 88.2, "IQ4_XS": 90.89, "Q4_0": 91.89, "Q3_K_M": 93.5, "Q4_K_M": 105.45},
    "gpt2": {"Q2_K": 70.68, "Q3_K_M": 81.52, "IQ4_XS": 82.19, "Q4_0": 84.99, "Q4_K_M": 91.23},
    "1.7b": {"IQ4_XS": 940, "Q4_K_M": 1055},
}
RUNS = {  # the arguments of `awq bench`
    "widths-decode": f"{_WIDTHS} --tokens 1 16 --providers awq dense humming",
    "widths-prefill": f"{_WIDTHS} --tokens 512 2048 --providers awq dense",
    "matmul": "w4a16 --tokens 1 16 32 64 128 256 512 2048 --providers awq dense humming",
    # These two need a build for compute_80.
    "mma": "w4a16 --tokens 1 16 32 64 128 256 1024 2048 --providers awq marlin --dtype bfloat16",
    "mma-experts": f"{_EXPERTS} --tokens 1 16 64 256 2048 --providers awq marlin marlin-layer",
    "experts": "mixtral-experts qwen3-experts --tokens 1 256 2048 --dtype bfloat16",
    "attention": f"{_ATTENTION} --tokens 8192 --dtype bfloat16",
    "generate": "generate",
    "generate-h100": "generate",
    "other-shapes": "w4a16 --tokens 1 16 64 128 512 2048 --providers awq dense",
    "shards": "w4a16 --tokens 1 16 64 256 2048 --providers awq marlin machete --dtype bfloat16",
    "serve": "serve --peers vllm vllm-marlin",
    "cpu-serve": f"serve --model llama-3.2-1b --peers llama.cpp --clients 1 8 {_SHORT_REQUESTS}",
    "drafts": "drafts smollm2-360m-awq",
    "cpu-drafts": "drafts smollm2-360m-awq",
    "cpu-matmul": "w4a16 --providers awq dense --device cpu",
    "cpu-widths": "w4a16 --bits 2 3 4 5 6 8 --tokens 1 64 --providers awq --device cpu",
    "cpu-w4a8": "w4a8 --providers awq w4a16 dense --device cpu",
    "cpu-135m": "llama-cpp --model smollm2-135m",
    "cpu-1b": "llama-cpp --model llama-3.2-1b --prompt 128 --new-tokens 16",
    "cpu-1b-avx2": "llama-cpp --model llama-3.2-1b --prompt 128 --new-tokens 16",  # with both capped at AVX2
    "quantize-default": "quantize --effort default",
    "quantize-depth": "quantize --model smollm2-135m --layers 6 60 --effort fast --samples 2 --seq-len 64 --device cpu",
    "quality-steps": f"{_CALIBRATED} --steps nearest gptq scales fast search",
    "quality-default": f"{_CALIBRATED} --steps default --kv-bits 8 4",
    "quality-written": f"{_QUALITY} --steps default",
    "quality-w4a8": f"{_CALIBRATED} --steps default --scheme w4a8",
    "quality-w4a4": f"{_CALIBRATED} --steps default --scheme w4a4",
    "quality-best": f"{_CALIBRATED} --steps best",
    "sizes-135m": f"{_MEASURED} --calib wikitext2-valid.txt --steps default",
    "sizes-135m-best": f"{_MEASURED} --calib wikitext2-valid.txt --steps best",
    "sizes-1.7b": f"{_ON['1.7b']} --calib wikitext2-valid.txt --steps default",
    **{f"gguf-{name}": f"{start} --calib wikitext2-valid.txt --steps default" for name, start in _ON.items()},
    **{
        f"gguf-{name}-peer": f"{_ON[name]} --steps --peers {' '.join(f'{name}-{kind}.gguf' for kind in sizes)}"
        for name, sizes in GGUF_SIZES.items()
    },
    "gguf-written": f"{_MEASURED} --steps default --gguf-type IQ4_XS",
}
GENERATIONS = {
    "Llama-3-8B": "--batch 1 16 64 256",
    "Llama-3-8B, 6-bit head": "--head-bits 6 --batch 1 16 64",
    "Llama-3-8B, W4A8": "--scheme w4a8 --batch 1 16 64",
    "Qwen3-30B-A3B": "--model qwen3-30b-a3b --batch 1",
    "Qwen3-30B-A3B, 6-bit head": "--model qwen3-30b-a3b --head-bits 6 --batch 1",
}
OTHER_SHAPES = {
    **{f"Qwen2.5-{size}": f"--model qwen2.5-{size.lower()}" for size in ("0.5B", "7B", "14B")},
    "Llama-3-70B": "--model llama-3-70b",
    "Llama-3-8B, groups of 32": "--group-size 32",
}
SHARDS = {  # of a Llama-3-70B block
    f"{n} GPUs": f"--shape 8192x{10240 // n} {8192 // n}x8192 8192x{57344 // n} {28672 // n}x8192" for n in (2, 4, 8)
}
VARIANTS = {  # further arguments for each of a run's commands
    "generate": [*GENERATIONS.values()],
    "generate-h100": [*GENERATIONS.values()],
    "other-shapes": [*OTHER_SHAPES.values()],
    "shards": [*SHARDS.values()],
    "sizes-135m": [
        "--size 105MB",
        "--size 80MB",
        "--bits 4 --head-bits 6",
        "--size 65MB",
        "--bits 3 --head-bits 4 --group-size 32",
        "--bits 3",
    ],
    "sizes-135m-best": ["--bits 3"],
    "sizes-1.7b": ["--size 1056MB", "--size 940MB", "--steps best"],
    **{
        f"gguf-{name}": [
            each for kind, size in sizes.items() for each in (f"--gguf-type {kind}", f"--format gguf --size {size}MB")
        ]
        for name, sizes in GGUF_SIZES.items()
    },
}


def measure(name: str) -> None:
    reports = [_bench(RUNS[name], variant) for variant in VARIANTS.get(name, [""])]
    rows = [row for report in reports for row in report.pop("rows")]
    lines = ",\n".join(json.dumps({key: _rounded(value) for key, value in row.items()}) for row in rows)
    head = json.dumps({"command": f"awq bench {RUNS[name]}"} | reports[0])[:-1]
    (FIGURES / f"{name}.json").write_text(f'{head}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")


def _bench(arguments: str, variant: str) -> Row:
    command = [sys.executable, "-m", "awq", "bench", *arguments.split(), *variant.split(), "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    kernels = report.pop("ops", {}).items()
    sums = [{"op": op} | row for op, each in kernels for row in each if row["workload"] == "sum"]
    rows = report.pop("rows", []) + sums
    return report | {"rows": [{"arguments": variant} | row for row in rows] if variant else rows}


def _rounded(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def read(name: str) -> Row:
    return json.loads((FIGURES / f"{name}.json").read_bytes())


def rows_of(name: str, **wanted: object) -> list[Row]:
    return [row for row in read(name)["rows"] if all(row.get(key) == value for key, value in wanted.items())]


def number(value: float | None) -> str:
    """Three significant digits, or all of a larger whole number."""
    return "" if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(head: Sequence[object], rows: Iterable[Sequence[object]], *runs: str) -> str:
    """The table, and under it the machines that its runs were made on, with links to their commands and JSON."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (head, *rows)]
    lines.insert(1, "|---" * len(head) + "|")
    links: dict[str, list[str]] = {}
    for name in runs:
        links.setdefault(read(name)["device"], []).append(f"[{name}](figures/{name}.json)")
    sources = " ".join(f"{device}: {', '.join(names)}." for device, names in links.items())
    return "\n".join(lines) + (f"\n\n{sources}\n" if sources else "\n")


def times(name: str, **wanted: object) -> dict[int, dict[str, float]]:
    """The median microseconds of a kernel run, by tokens and provider."""
    found: dict[int, dict[str, float]] = {}
    for row in rows_of(name, **wanted):
        if row["p50"]:
            found.setdefault(row["tokens"], {})[row["provider"]] = row["p50"]
    return found


def fastest_peer(providers: dict[str, float]) -> tuple[float, str]:
    return min((time, name) for name, time in providers.items() if name != "awq")


def by_tokens(name: str, labels: dict[str, str], unit: float = 1) -> str:
    found = times(name)
    rows = ([label, *(number(each[provider] / unit) for each in found.values())] for provider, label in labels.items())
    return table(["Tokens", *(f"{tokens:,}" for tokens in found)], rows, name)


def separate(name: str) -> str:
    """A table of figures that were copied from the printed output of a run, as its `about` describes."""
    recorded = read("separate")[name]
    rows = (
        [label, *(format(value, recorded.get("format", ",")) for value in values)]
        for label, *values in recorded["rows"]
    )
    return table(recorded["head"], rows) + f"\n{recorded['device']}: [separate](figures/separate.json).\n"


def by_width(name: str) -> dict[int, dict[int, dict[str, float]]]:
    return {bits: times(name, op="w4a16" if bits == 4 else f"w4a16, {bits} bits") for bits in (2, 3, 4, 5, 6, 8)}


def widths() -> str:
    runs = {"widths-decode": ("humming", "Humming"), "widths-prefill": ("dense", "cuBLAS")}
    head: list[str] = ["Tokens"]
    rows: dict[int, list[str]] = {}
    for name, (peer, label) in runs.items():
        found = by_width(name)
        head += [text for tokens in found[4] for text in (f"{tokens:,}", label)]
        for bits, by_tokens in found.items():
            rows.setdefault(bits, []).extend(number(each[who]) for each in by_tokens.values() for who in ("awq", peer))
    return table(head, ([f"{bits} bits", *cells] for bits, cells in rows.items()), *runs)


def cpu_widths() -> str:
    found = by_width("cpu-widths")
    rows = ([f"{bits} bits", *(number(each["awq"] / 1e3) for each in by.values())] for bits, by in found.items())
    return table(["Tokens", *found[4]], rows, "cpu-widths")


def other_kernels() -> str:
    def rows() -> Iterator[list[str]]:
        for name in ("experts", "attention"):
            for op in dict.fromkeys(row["op"] for row in rows_of(name)):
                for tokens, each in times(name, op=op).items():
                    time, peer = fastest_peer(each)
                    yield [f"`{op}`", f"{tokens:,}", number(each["awq"]), f"{number(time)}, {peer}"]

    return table(["Op", "Tokens", "awq", "The fastest peer"], rows(), "experts", "attention")


def ratios(found: dict[int, dict[str, float]], peer: str) -> dict[int, str]:
    """awq's time over a peer's."""
    return {tokens: f"{each['awq'] / each[peer]:.2f}" for tokens, each in found.items()}


def mma() -> str:
    found = {"Llama-3-8B's four matmuls": ratios(times("mma"), "marlin")}
    for op, model in (("qwen3-experts", "Qwen3-30B-A3B"), ("mixtral-experts", "Mixtral-8x7B")):
        found[f"{model}'s layer of experts"] = ratios(times("mma-experts", op=op), "marlin-layer")
        found[f"{model}, beside Marlin's two matmuls alone"] = ratios(times("mma-experts", op=op), "marlin")
    rows = ([label, *(each.get(tokens, "") for tokens in times("mma"))] for label, each in found.items())
    return table(["Tokens", *(f"{tokens:,}" for tokens in times("mma"))], rows, "mma", "mma-experts")


def other_shapes() -> str:
    """awq's share of the roofline, and its time over cuBLAS's."""

    def cells(arguments: str) -> Iterator[str]:
        for row in rows_of("other-shapes", arguments=arguments, provider="awq"):
            ratio = ratios(times("other-shapes", arguments=arguments), "dense")[row["tokens"]]
            yield f"{row['roofline_share']:.0%} / {ratio}"

    rows = ([label, *cells(arguments)] for label, arguments in OTHER_SHAPES.items())
    return table(["Tokens", *(f"{tokens:,}" for tokens in times("other-shapes"))], rows, "other-shapes")


def shards() -> str:
    found = {label: times("shards", arguments=arguments) for label, arguments in SHARDS.items()}
    rows = (
        [label, *(f"{each['awq'] / fastest_peer(each)[0]:.2f}" for each in by_tokens.values())]
        for label, by_tokens in found.items()
    )
    return table(["Tokens", *(f"{tokens:,}" for tokens in times("shards"))], rows, "shards")


def generation() -> str:
    def cell(row: Row, batch: int) -> str:
        share = row.get(f"bus_share_at_{batch}")
        return number(row.get(f"tokens_per_second_at_{batch}")) + (f" / {share:.0%}" if share else "")

    runs, batches = ("generate", "generate-h100"), (1, 16, 64, 256)
    rows = (
        [label, read(name)["device"].split()[1], *(cell(row, batch) for batch in batches), number(row["prefill_ms"])]
        for name in runs
        for label, arguments in GENERATIONS.items()
        for row in rows_of(name, arguments=arguments)
    )
    return table(["Shape", "Card", *(f"Batch {batch}" for batch in batches), "Prefill, ms"], rows, *runs)


def cpu_generation() -> str:
    runs = {"cpu-135m": "SmolLM2-135M", "cpu-1b": "Llama-3.2-1B", "cpu-1b-avx2": "Llama-3.2-1B, AVX2"}
    keys = ("megabytes", "decode_tokens_per_second", "prefill_tokens_per_second")
    rows = (
        [label, row["provider"], *(number(row[key]) for key in keys)]
        for name, label in runs.items()
        for row in rows_of(name)
    )
    return table(["Shape", "", "MB", "Decoding", "Prefill"], rows, *runs)


def serving(name: str) -> str:
    """Tokens a second, and the 99th percentile of the time to the first token."""
    found = [row for row in rows_of(name) if "tokens_per_second" in row]
    cells: dict[str, list[str]] = {}
    for row in found:
        cells.setdefault(row["provider"], []).append(
            f"{number(row['tokens_per_second'])} / {number(row['first_token_p99_ms'])}"
        )
    rows = ([PROVIDERS.get(provider, provider), *own] for provider, own in cells.items())
    return table(["Clients", *dict.fromkeys(row["clients"] for row in found)], rows, name)


def drafts() -> str:
    tasks = {"edit": "Editing a file", "prose": "Free prose"}
    rows = (
        [
            f"{tasks[row['task']]}, {place}",
            number(row["tokens_per_second"]),
            number(row["with_drafts"]),
            f"{row['ratio']:.2f}",
        ]
        for name, place in (("drafts", "GPU"), ("cpu-drafts", "CPU"))
        for row in rows_of(name)
    )
    return table(["", "Without", "With prompt lookup", "Ratio"], rows, "drafts", "cpu-drafts")


def headline_speed() -> str:
    vllm, gpu, cpu = read("separate")["vllm"], rows_of("generate")[0], rows_of("cpu-1b")

    def on_gpu(what: str, key: str, column: str, rate: Callable[[float], float] = float) -> list[str]:
        peers = (row for row in vllm["rows"] if row[0] in PROVIDERS.values())
        fastest, peer = max((rate(row[vllm["head"].index(column)]), row[0]) for row in peers)
        return [
            f"Llama-3-8B's shape on an {vllm['device'].split()[1]}, {what}",
            number(rate(gpu[key])),
            f"{number(fastest)}, {peer}",
        ]

    def on_cpu(what: str, key: str) -> list[str]:
        return [
            f"Llama-3.2-1B's shape on two CPU cores, {what}",
            number(cpu[0][key]),
            f"{number(cpu[1][key])}, {cpu[1]['provider']}",
        ]

    def over_http(clients: int) -> list[str]:
        ours, *peers = ((row["tokens_per_second"], row["provider"]) for row in rows_of("serve", clients=clients))
        what = f"The same on an {read('serve')['device'].split()[1]}, served to {clients} clients"
        return [what, number(ours[0]), f"{number(max(peers)[0])}, {PROVIDERS[max(peers)[1]]}"]

    rows = [
        on_gpu("batch 1", "tokens_per_second_at_1", "Batch 1"),
        on_gpu("batch 256", "tokens_per_second_at_256", "Batch 256"),
        on_gpu("prefill", "prefill_ms", "Prefill, ms", lambda milliseconds: 2048 * 1e3 / milliseconds),
        over_http(16),
        over_http(256),
        on_cpu("batch 1", "decode_tokens_per_second"),
        on_cpu("prefill", "prefill_tokens_per_second"),
    ]
    return table(["", "awq", "Peer"], rows)


def quantizing() -> str:
    runs = {"quantize-default": "Llama-3-8B", "quantize-depth": "SmolLM2-135M on a CPU, `fast`, 128 tokens"}
    keys = ("source_gb", "block_seconds", "gpu_gb", "host_gb")
    rows = (
        [label, row["layers"], *(number(row.get(key)) for key in keys)]
        for name, label in runs.items()
        for row in rows_of(name)
    )
    return table(
        ["Shape", "Blocks", "GB of weights", "Seconds a block", "GB on the GPU", "GB on the host"], rows, *runs
    )


def quality() -> str:
    labels = {
        ("steps", "nearest", None): "Rounding to nearest",
        ("steps", "gptq", None): "GPTQ on one grid, and a sweep",
        ("steps", "scales", None): "And scales",
        ("steps", "fast", None): "And 4 grids: **`fast`**",
        ("steps", "search", None): "And 16 grids and three sweeps",
        ("default", "default", None): "And the refit: **`default`**",
        ("best", "best", None): "And the whole model's KL, written text and tuning: **`best`**",
        ("written", "default", None): "`default` without `--calib`",
        ("default", "default", 8): "`default` with `--kv-bits 8`",
        ("default", "default", 4): "`default` with `--kv-bits 4`",
        ("w4a8", "default", None): "`default` with `--scheme w4a8`",
        ("w4a4", "default", None): "`default` with `--scheme w4a4`",
    }
    rows = (
        [
            label,
            kl(row["kl"]),
            f"{row['top1']:.1%}",
            f"{row['perplexity']:.2f}",
            kl(row.get("kl_code")),
            kl(row.get("kl_chat")),
        ]
        for (name, step, bits), label in labels.items()
        for row in rows_of(f"quality-{name}", step=step, kv_bits=bits)
    )
    runs = dict.fromkeys(f"quality-{name}" for name, _, _ in labels)
    return table(["", "KL", "Top-1", "Perplexity", "KL, code", "KL, chat"], rows, *runs)


def kl(value: float | None) -> str:
    return "" if value is None else f"{value:.{3 if value >= 0.01 else 4}f}"


def sizes() -> str:
    runs = {"sizes-135m": "", "sizes-135m-best": " --effort best"}
    rows = (
        [
            f"`{row['arguments']}{more}`",
            number(row["megabytes"]),
            kl(row["kl"]),
            f"{row['top1']:.1%}",
            kl(row["kl_code"]),
        ]
        for name, more in runs.items()
        for row in rows_of(name)
    )
    return table(["", "MB", "KL", "Top-1", "KL, code"], rows, *runs)


def gguf_rows(model: str, kind: str) -> list[Row]:
    """llama.cpp's file of a type, awq's, and awq's best of that size."""
    ours = (f"--gguf-type {kind}", f"--format gguf --size {GGUF_SIZES[model][kind]}MB")
    peer = rows_of(f"gguf-{model}-peer", step=f"{model}-{kind}.gguf")
    return peer + [rows_of(f"gguf-{model}", arguments=arguments)[0] for arguments in ours]


def gguf() -> str:
    def cells(found: list[Row]) -> list[str]:
        return [number(found[0]["megabytes"]), *(f"{kl(row['kl'])} / {kl(row['kl_code'])}" for row in found)]

    rows = [[title(model), kind, *cells(gguf_rows(model, kind))] for model in MODELS for kind in GGUF_SIZES[model]]
    rows.append(
        [
            f"{title('135m')}, without `--calib`",
            "IQ4_XS",
            *cells(gguf_rows("135m", "IQ4_XS")[:1] + rows_of("gguf-written")),
            "",
        ]
    )
    runs = (name for name in RUNS if name.startswith("gguf"))
    return table(["", "Type", "MB", "llama.cpp", "awq", "awq with `--size`"], rows, *runs)


def title(model: str) -> str:
    return MODELS[model].partition("/")[2]


def results(row: Row) -> tuple[Row, ...]:
    """A method's figures for both models. In their place, a row may name the run to read."""
    small, large = (row.get(model, {}) for model in ("135m", "1.7b"))
    return tuple(
        rows_of(each["run"], arguments=each.get("arguments"))[0] if "run" in each else each for each in (small, large)
    )


@contextmanager
def plot(name: str, models: Sequence[str]) -> Iterator[Any]:
    """Panels of KL against size, one for each model."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "awq", "font.size": 9}
    figure, panels = plt.subplots(1, len(models), figsize=(9, 3.8), layout="constrained")
    yield panels
    for axes, model in zip(panels, models, strict=True):
        axes.set(title=title(model), xlabel="MB of weights", yscale="log")
        axes.margins(x=0.2, y=0.1)
        axes.yaxis.set_major_formatter("{x:g}")
        if model == "1.7b":  # its points lie within one power of ten
            axes.yaxis.set_minor_formatter("{x:g}")
    panels[0].set(ylabel="KL, nats")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(FIGURES / f"{name}.svg", metadata={"Date": None, "Creator": None})


def draw(axes: Any, rows: Mapping[str, Row], style: str, label: str, names: bool = True) -> None:
    places = {name: (row["megabytes"], row["kl"]) for name, row in rows.items()}
    axes.plot(*zip(*places.values(), strict=True), style, label=label)
    for name, place in places.items() if names else ():
        shift = -11 if name in ("IQ4_XS", "Q4_K_M", "4 bits, best") else 5  # these have a neighbour above
        axes.annotate(name, place, xytext=(0, shift), textcoords="offset points", ha="center", fontsize=7)


def plot_sizes() -> None:
    """Each method that has a `point` to label it."""
    with plot("sizes", ("135m", "1.7b")) as panels:
        for index, axes in enumerate(panels):
            for tool, style in {"awq": "oC0", "llama.cpp": "sC1", "AutoRound": "^C2"}.items():
                found = {
                    row["point"]: results(row)[index]
                    for row in rows_of("peers")
                    if "point" in row and tool in row["method"]
                }
                draw(axes, {name: row for name, row in found.items() if "megabytes" in row}, style, tool)


def plot_gguf() -> None:
    series = {"llama.cpp": "sC1", "awq, the same type": "oC0", "awq with --size": "D-C2"}
    with plot("gguf", list(MODELS)) as panels:
        for axes, model in zip(panels, MODELS, strict=True):
            for index, (label, style) in enumerate(series.items()):
                draw(axes, {kind: gguf_rows(model, kind)[index] for kind in GGUF_SIZES[model]}, style, label, not index)


def peers(only_headline: bool = False) -> str:
    def cells(row: Row) -> list[str]:
        found = (text for each in results(row) for text in (number(each.get("megabytes")), kl(each.get("kl"))))
        return [row["method"], *found]

    rows = [cells(row) for row in rows_of("peers") if row.get("headline") or not only_headline]
    return table(["", "SmolLM2-135M: MB", "KL", "SmolLM2-1.7B-Instruct: MB", "KL"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "headline-quality": lambda: peers(only_headline=True),
    "headline-speed": headline_speed,
    "peers": peers,
    "sizes": sizes,
    "gguf": gguf,
    "widths": widths,
    "cpu-widths": cpu_widths,
    "quality": quality,
    "generation": generation,
    "cpu-generation": cpu_generation,
    "serving": lambda: serving("serve"),
    "cpu-serving": lambda: serving("cpu-serve"),
    "drafts": drafts,
    "quantizing": quantizing,
    "matmul": lambda: by_tokens("matmul", {"awq": "awq", "dense": "cuBLAS", "humming": "Humming"}),
    "mma": mma,
    "other-shapes": other_shapes,
    "shards": shards,
    **{name: partial(separate, name) for name in ("vllm", "vllm-qwen3", "serving-h200", "large-blocks", "w4a8")},
    "other-kernels": other_kernels,
    "cpu-matmul": lambda: by_tokens("cpu-matmul", {"awq": "awq", "dense": "`F.linear`"}, unit=1e3),
    "cpu-w4a8": lambda: by_tokens("cpu-w4a8", {"awq": "W4A8", "w4a16": "W4A16, per channel"}, unit=1e3),
}


def filled(page: str) -> str:
    return MARKED.sub(lambda match: match[1] + TABLES[match[2]]() + match[3], page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("measure").add_argument("runs", metavar="RUN", choices=RUNS, nargs="+")
    actions.add_parser("write")
    args = parser.parse_args()
    if args.action == "measure":
        for name in args.runs:
            measure(name)
    else:
        for path in PAGES:
            path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
        plot_sizes()
        plot_gguf()


if __name__ == "__main__":
    main()
