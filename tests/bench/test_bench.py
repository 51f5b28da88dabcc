"""What the harness reports, never how fast anything is."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from awq import _native
from awq.bench import attention, elementwise, experts, harness, integer, report, shapes, timing
from awq.bench.spec import Op, Point, Settings, Unavailable, Workload
from awq.cli import main
from awq.errors import InputError
from awq.ops import cpu_support

SMALL = ["--shape", "256x128", "128x64", "--tokens", "1", "20", "--dtype", "float16"]
ROOFLINE = timing.Roofline(bytes_per_second=1e9, flops_per_second=1e12)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing.Roofline, "measure", lambda device, dtype: ROOFLINE)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setitem(sys.modules, "humming.layer", None)


def test_only_right_providers_are_timed():
    def absent():
        raise Unavailable("not installed")

    providers = {
        "right": lambda: [torch.neg],
        "wrong": lambda: [torch.abs],
        "nan": lambda: [lambda x: x * torch.nan],
        "crashing": lambda: [lambda x: x[5, 5]],
        "absent": absent,
    }
    point = Point(torch.ones(4), -torch.ones(4), flops=10**6, bytes_moved=3000, providers=providers)
    op = Op("negation", "device", lambda _: (Workload(name, lambda _: point, 1e-6) for name in "ab"), {})
    rows = harness.run(op, Settings(torch.device("cpu"), torch.float32, ((1, 1), (1, 1)), 128), [1], ROOFLINE)

    a, b, total = (row for row in rows if row.provider == "right")
    assert 0 < a.p10 <= a.p50 <= a.p90
    assert (total.workload, total.p50, total.floor) == ("sum", a.p50 + b.p50, pytest.approx(6.0))
    notes = {row.provider: row.note.split(":")[0] for row in rows if row.workload == "sum" and row.p50 is None}
    assert notes == {"wrong": "wrong result", "nan": "wrong result", "crashing": "failed", "absent": "not installed"}


def test_json_has_a_row_for_everything(device, capsys):
    ops = ["w4a16", "w4a16-load", *(["w4a16-call"] if device == "cuda" else [])]
    assert main(["bench", *ops, *SMALL, "--device", device, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["ops"]) == ops
    rows = report["ops"]["w4a16"]
    assert len(rows) == 3 * 2 * 6
    assert all(row["p50"] and row["error"] < 2e-3 for row in rows if row["provider"] in ("awq", "dense"))
    assert all(row["note"] for row in rows if row["provider"] == "humming")


def test_each_width_is_an_op_of_its_own(device, capsys):
    assert main(["bench", "w4a16", *SMALL, "--bits", "3", "8", "--providers", "awq", "--device", device, "--json"]) == 0
    narrow, wide = json.loads(capsys.readouterr().out)["ops"].values()
    assert all(row["p50"] and row["error"] < 2e-3 for row in narrow + wide)


def test_the_engines_ops_are_right_in_the_harness(device, capsys):
    ops = [*attention.OPS, *elementwise.OPS]
    assert main(["bench", *ops, "--tokens", "40", "--device", device, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["ops"]
    assert list(results) == ops
    assert not [row for rows in results.values() for row in rows if "wrong" in (row["note"] or "")]


def test_the_integer_ops_are_right_in_the_harness(device, capsys):
    assert main(["bench", *integer.OPS, "--shape", "576x64", "--tokens", "70", "--device", device, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["ops"]
    assert list(results) == list(integer.OPS)
    assert all(row["p50"] for rows in results.values() for row in rows if row["provider"] != "humming")


def test_a_layer_of_experts_is_right_in_the_harness(device):
    settings = Settings(torch.device(device), torch.bfloat16, (), 32)
    rows = harness.run(
        experts.op("tiny", replace(shapes.MODELS["tiny"], experts=shapes.ExpertShape(4, 2, 32))),
        settings,
        [5],
        ROOFLINE,
    )
    assert all(row.p50 for row in rows if row.provider == "awq")
    assert not [row for row in rows if "wrong" in (row.note or "")]


def test_the_table_and_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", *SMALL, "--device", "cpu", "--plot", str(tmp_path / "speed.svg")]) == 0
    assert "humming       needs a GPU" in capsys.readouterr().out
    assert "4-bit roofline" in (tmp_path / "speed.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax"], "no benchmark 'softmax'"),
        (["--model", "nowhere"], "llama-3-8b"),
        (["--shape", "100x64"], "don't divide 100 inputs"),
        (["w4a8", "--shape", "100x64"], "No transform takes 100 inputs"),
        ([*SMALL, "--providers", "exllama"], "no provider exllama"),
        (["--plot", "nowhere/speed.png"], "a folder that exists"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_shapes_from_a_config(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": sizes}), encoding="utf-8-sig")
    expected = ((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096))
    assert shapes.of_model(str(tmp_path)) == shapes.of_model("Llama-3-8B") == expected
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"intermediate_size": "big"}))
    with pytest.raises(InputError, match="intermediate_size"):
        shapes.of_model(str(tmp_path))


def test_a_cpu_is_described_with_its_kernels_or_without(monkeypatch):
    cpu = torch.device("cpu")
    assert f", {cpu_support.extension().instruction_set()}, " in report.machine(cpu)["device"]
    cpu_support.extension.cache_clear()
    monkeypatch.setattr(_native, "is_built", lambda backend: False)
    _native.load.cache_clear()
    assert ", no kernels, " in report.machine(cpu)["device"]
