"""What the commands tell of a model before it is made, and beside others."""

import json
import re
import shutil

import pytest
from support.checkpoints import contents

SMALL = ["--samples", 4, "--seq-len", 32]


@pytest.fixture
def narrow(awq, source, text_file, tmp_path):
    assert awq("quantize", source, tmp_path / "narrow", "--calib", text_file, *SMALL, "--bits", 2)[0] == 0
    return tmp_path / "narrow"


@pytest.mark.parametrize("options", ["", "--bits 3", "--head-bits 6", "--size 6bpw", "--scheme w4a8"])
def test_a_dry_run_needs_no_weights_and_foretells_the_size(awq, source, text_file, tmp_path, options):
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    before = contents(tmp_path)
    status, out, _ = awq("quantize", bare, "--dry-run", *options.split())
    assert status == 0 and contents(tmp_path) == before and "Memory to quantize" in out
    assert ("lm_head: --head-bits or --size" in out) == (not re.search("head|size", options))

    assert awq("quantize", source, tmp_path / "out", "--calib", text_file, *SMALL, *options.split())[0] == 0
    foretold = float(re.search(r"at most ([\d.]+) kB", out)[1]) * 1e3
    assert (tmp_path / "out" / "model.safetensors").stat().st_size == pytest.approx(foretold, rel=0.03)


def test_a_dry_run_refuses_what_the_run_would(refused, source):
    assert "smallest size" in refused("quantize", source, "--dry-run", "--size", "1kB")


def test_several_models_give_one_table(awq, source, quantized, narrow, text_file):
    against = ["--reference", source, "--text", text_file, *SMALL]
    alone = [json.loads(awq("eval", model, *against, "--json")[1]) for model in (quantized, narrow)]
    assert json.loads(awq("eval", quantized, narrow, *against, "--json")[1]) == alone
    assert [each["weight_bytes"] for each in alone] == [
        (model / "model.safetensors").stat().st_size for model in (quantized, narrow)
    ]
    assert all(each["kl_interval"][0] < each["kl"] < each["kl_interval"][1] for each in alone)

    status, out, _ = awq("eval", quantized, narrow, *against)
    head, first, second = out.splitlines()[:3]
    assert status == 0 and head.startswith("Model") and first.startswith(str(quantized))
    assert f"{alone[1]['kl']:.4f}" in second and f"{alone[1]['kl'] - alone[0]['kl']:+.4f} (+" in second


def test_a_poor_result_is_a_failed_exit_and_is_kept(awq, source, quantized, narrow, text_file, tmp_path):
    against = ["--reference", source, "--text", text_file, *SMALL]
    limit = 2 * json.loads(awq("eval", quantized, *against, "--json")[1])["kl"]
    assert awq("eval", quantized, *against, "--max-kl", limit)[0] == 0
    status, out, err = awq("eval", quantized, narrow, *against, "--max-kl", limit)
    assert status == 1 and str(narrow) in out and str(narrow) in err.splitlines()[-1]

    for name, most, expected in (("good", 100, 0), ("poor", 1e-9, 1)):
        assert awq("quantize", source, tmp_path / name, "--calib", text_file, *SMALL, "--max-kl", most)[0] == expected
        assert (tmp_path / name / "model.safetensors").exists() and not (tmp_path / f"{name}.partial").exists()
