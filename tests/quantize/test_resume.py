import json
import os
import shutil
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from support.checkpoints import contents, editing_json, editing_tensors, load, logits, relative_error
from support.corpora import as_jsonl, saved
from support.runs import command, finish, start, stop_at_the_second_block
from support.tiny import prose, save_tiny, tiny_model, tiny_tokenizer

from awq.checkpoint.output import Output
from awq.cli import main
from awq.errors import CheckpointError
from awq.quantize.calibration import Samples
from awq.quantize.job import Job

SMALL = ["--samples", 4, "--seq-len", 32]


@pytest.fixture
def run(source, text_file, capsys):
    def run(out, *more, model=source):
        status = main([str(word) for word in ("quantize", model, out, "--calib", text_file, *SMALL, *more)])
        return status, capsys.readouterr().err

    return run


@pytest.fixture
def solved(monkeypatch):
    """The numbers of the blocks that are solved from now on."""
    numbers, solve = [], Job.solve
    monkeypatch.setattr(Job, "solve", lambda self, index, *rest: (numbers.append(index), solve(self, index, *rest))[1])
    return numbers


@pytest.fixture(scope="module")
def stopped(source, text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    stop_at_the_second_block([source, folder / "out", "--calib", text_file, *SMALL])
    return folder


@pytest.fixture
def unfinished(stopped, tmp_path):
    """An output whose run has finished one of its two blocks."""
    return shutil.copytree(stopped, tmp_path / "work") / "out"


def test_a_kill_at_any_moment_loses_no_finished_block_and_no_file(run, checkpoint, tmp_path, monkeypatch, solved):
    """The disk is copied before and after each rename, which is all that a kill could leave."""
    work, moments = tmp_path / "work", []
    shutil.copytree(checkpoint, work / "out")
    (work / "out" / "notes.txt").write_text("mine")

    def remember():
        if not moments or contents(moments[-1]) != contents(work):
            moments.append(shutil.copytree(work, tmp_path / f"moment{len(moments)}"))

    def watched(path, move, target):
        remember()
        move(path, target)
        if not target.name.startswith(("samples", "job", "block")):  # then only the next file is begun
            remember()

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, partialmethod(watched, getattr(Path, name)))
        assert run(work / "out", "--overwrite", "--effort", "fast")[0] == 0
    assert len(moments) > 10 and (work / "out" / "notes.txt").read_text() == "mine"

    for moment in moments:
        finished = [int(path.stem[-1]) + 1 for path in moment.glob("out.partial/awq-state/streams-*")]
        solved.clear()
        assert run(moment / "out", "--overwrite", "--effort", "fast")[0] == 0
        assert solved == list(range(max(finished, default=0), 2)) and contents(moment) == contents(work)


@pytest.mark.parametrize(
    "options",
    ["--effort default", "--effort best", "--effort best --scheme w4a4", "--size 6bpw", "--bits 3 --head-bits 5"],
)
def test_a_resumed_run_writes_the_same_bytes_and_no_new_text(run, source, text_file, tmp_path, device, options):
    more = ["--device", device, *options.split()]
    run(tmp_path / "unbroken", *more)
    stop_at_the_second_block([source, tmp_path / "out", "--calib", text_file, *SMALL, *more])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("awq.quantize.job.load_writer", lambda *_: pytest.fail("the text was kept"))
        assert "Resuming after 1 of 2 blocks" in run(tmp_path / "out", *more)[1]
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_a_resumed_budget_is_not_surveyed_again(run, source, text_file, tmp_path, monkeypatch):
    stop_at_the_second_block([source, tmp_path / "out", "--calib", text_file, *SMALL, "--size", "6bpw"])
    assert "the size in bytes" in run(tmp_path / "out", "--size", "7bpw")[1]
    monkeypatch.setattr("awq.quantize.outline.allocate", lambda *_: pytest.fail("the choices were kept"))
    assert run(tmp_path / "out", "--size", "6bpw")[0] == 0


def die_after_publishing(*arguments):
    Output.discard_state = lambda self: self.folder.exists() and os._exit(9)
    command(*arguments)


def test_a_real_death_frees_the_output_even_after_it_has_appeared(run, source, text_file, tmp_path, solved):
    arguments = [source, tmp_path / "out", "--calib", text_file, *SMALL, "--device", "cpu"]
    assert finish(start(die_after_publishing, "quantize", *arguments)) == [9]
    assert (tmp_path / "out.partial" / "awq.lock").exists()
    with pytest.raises(CheckpointError, match="already exists"):  # to any other writer, it is a finished model
        Output(tmp_path / "out", overwrite=False)
    assert run(tmp_path / "out", "--device", "cpu")[0] == 0
    assert solved == [] and list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--group-size", 32], "the group size 64, not 32"),
        (["--effort", "fast"], "the effort default, not fast"),
        (["--format", "compressed-tensors"], "the format gemm, not compressed-tensors"),
        (["--scheme", "w4a8"], "the scheme w4a16, not w4a8"),
        (["--head-bits", 8], "the head bits unset, not 8"),
        (["--size", "7bpw"], "the size in bytes"),
        (["--bits", 3], "the bits 4, not 3"),
        (["--samples", 5], "the number of samples 4, not 5"),
        (["--seq-len", 16], "the sample length 32, not 16"),
    ],
)
def test_other_settings_are_refused(run, unfinished, change, message):
    before = contents(unfinished.parent)
    status, err = run(unfinished, *change)
    assert status == 1 and message in err and "--overwrite" in err and contents(unfinished.parent) == before


def test_other_text_is_refused_until_the_user_starts_again(run, unfinished, tmp_path, solved):
    (tmp_path / "other.txt").write_bytes(f"x{prose(0)[1:]}".encode())
    assert "has other calibration text" in run(unfinished, "--calib", tmp_path / "other.txt")[1]
    assert run(unfinished, "--calib", tmp_path / "other.txt", "--overwrite")[0] == 0 and solved == [0, 1]


def test_the_source_is_known_by_its_contents(run, source, unfinished, tmp_path):
    moved, retuned, configured = (shutil.copytree(source, tmp_path / name) for name in "abc")
    with editing_tensors(retuned) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][0, 0] += 0.001
    with editing_json(configured / "config.json") as config:
        config["rms_norm_eps"] = 1e-3
    assert all("another source model" in run(unfinished, model=model)[1] for model in (retuned, configured))
    assert "Resuming" in run(unfinished, model=moved)[1]


@pytest.mark.parametrize(
    "name", ["job.json", "samples.safetensors", "block-00000.safetensors", "streams-00000.safetensors"]
)
def test_damage_is_noticed_before_more_work(run, unfinished, name, solved):
    path = unfinished.with_name("out.partial") / "awq-state" / name
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    status, err = run(unfinished)
    assert status == 1 and "is damaged" in err and solved == []


def test_the_state_is_as_documented_and_a_later_version_is_refused(run, unfinished):
    state = unfinished.with_name("out.partial") / "awq-state"
    files = ["block-00000.safetensors", "job.json", "samples.safetensors", "streams-00000.safetensors"]
    assert sorted(contents(state)) == files and json.loads((state / "job.json").read_text())["version"] == 1
    with editing_json(state / "job.json") as job:
        job["version"] = 2
    assert "A newer awq" in run(unfinished)[1]
    with editing_json(state / "job.json") as job:
        job.update(version=1, novelty=True, machine={"awq release": "0.0.0"})
    status, err = run(unfinished)
    assert status == 0 and "began with the awq release 0.0.0" in err


def test_a_second_run_on_one_output_is_refused(source, text_file, unfinished):
    with Output(unfinished, overwrite=False).claimed():
        before = contents(unfinished.parent / "out.partial" / "awq-state")
        assert finish(start(command, "quantize", source, unfinished, "--calib", text_file, *SMALL)) == [1]
        assert contents(unfinished.parent / "out.partial" / "awq-state") == before
        with pytest.raises(CheckpointError, match="Another run is writing"):
            Output(unfinished, overwrite=True)


def stop_as_the_first_release(source, out, calib, drawn_from):
    """It took the start of the text, recorded only the samples' origins, and gave every model float16 scales."""
    ids = tiny_tokenizer()(drawn_from).input_ids
    samples = Samples([torch.tensor(ids[:128]).view(4, 32)], [torch.tensor(ids[128:192]).view(2, 32)], "a file")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "draw_samples", lambda *_: samples)
        patch.setattr("awq.quantize.calibration.SAMPLE_FACTS", ("origin", "held_out_origin"))
        patch.setattr("awq.quantize.planner.scale_dtype", lambda _: torch.float16)
        stop_at_the_second_block([source, out, "--calib", calib, *SMALL])


def test_a_run_of_the_first_release_goes_on_with_its_own_samples(run, text_file, tmp_path, solved):
    source = save_tiny(tmp_path / "source", tiny_model().bfloat16())
    stop_as_the_first_release(source, tmp_path / "out", text_file, prose(0))
    (tmp_path / "other.txt").write_bytes(f"x{prose(0)[1:]}".encode())
    assert "other calibration text" in run(tmp_path / "out", "--calib", tmp_path / "other.txt", model=source)[1]
    assert "Resuming after 1 of 2" in run(tmp_path / "out", model=source)[1] and solved == [0, 1]
    assert relative_error(logits(load(tmp_path / "out")), logits(tiny_model())) < 0.4


def test_it_does_so_even_if_its_table_is_now_read_more_fully(run, source, tmp_path):
    row = {"instruction": prose(1, 20), "output": prose(2, 30), "history": [["Hello", "Hi"]]}
    calib, other = (
        saved(tmp_path / name, as_jsonl([each])) for name, each in (("a.jsonl", row), ("b.jsonl", prose(3)))
    )
    stop_as_the_first_release(source, tmp_path / "out", calib, f"{row['instruction']}\n\n{row['output']}")
    assert "other calibration text" in run(tmp_path / "out", "--calib", other)[1]
    assert "Resuming after 1 of 2" in run(tmp_path / "out", "--calib", calib)[1]
