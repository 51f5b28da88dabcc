import json
import shutil
import signal
from contextlib import contextmanager

import huggingface_hub
import pytest
from support.checkpoints import contents, load, logits, read_tensors, relative_error
from support.tiny import save_tiny, tiny_model

from awq.hf import skeleton
from awq.hf.export import save
from awq.quantize.job import Job

SMALL = ["--samples", 4, "--seq-len", 32, "--effort", "fast"]


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Job, "solve", lambda *_: pytest.fail("should fail before the long work"))


def test_a_run_ends_with_a_verdict_a_card_and_a_report(awq, source, text_file, tmp_path):
    out, report = tmp_path / "out", tmp_path / "report.html"
    status, _, err = awq("quantize", source, out, "--calib", text_file, *SMALL, "--report", report)
    assert status == 0 and "top-1 agreement" in err
    assert "| Effort | fast |" in (out / "README.md").read_text(encoding="utf-8")
    assert "down_proj" in report.read_text(encoding="utf-8")
    assert sorted(tmp_path.iterdir()) == [out, report]


def test_both_formats_hold_the_same_model(awq, source, text_file, tmp_path):
    for format in ("awq", "compressed-tensors"):
        assert awq("quantize", source, tmp_path / format, "--calib", text_file, *SMALL, "--format", format)[0] == 0
        assert (
            json.loads((tmp_path / format / "config.json").read_text())["quantization_config"]["quant_method"] == format
        )
    assert "model.layers.0.mlp.up_proj.weight_packed" in read_tensors(tmp_path / "compressed-tensors")
    assert relative_error(logits(load(tmp_path / "compressed-tensors")), logits(load(tmp_path / "awq"))) == 0


def test_layers_skipped_are_reported_and_listed(awq, text_file, tmp_path):
    source = save_tiny(tmp_path / "source", tiny_model(intermediate_size=44))
    status, _, err = awq("quantize", source, tmp_path / "out", "--calib", text_file, *SMALL)
    assert status == 0 and "Skipped model.layers.*.mlp.up_proj: its outputs aren't a multiple of 8." in err
    assert "Skipped model.layers.*.mlp.down_proj: groups of 64 don't divide its inputs." in err
    listed = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert listed == [f"model.layers.{n}.mlp.{name}_proj" for n in range(2) for name in ("gate", "up", "down")]
    assert relative_error(logits(load(tmp_path / "out")), logits(tiny_model(intermediate_size=44))) < 0.3


def test_a_model_too_large_to_hold_writes_the_same_text_block_by_block(awq, source, tmp_path, monkeypatch, device):
    arguments = ["--samples", 2, "--seq-len", 8, "--effort", "fast", "--device", device]
    assert "too large" not in awq("quantize", source, tmp_path / "whole", *arguments)[2]
    monkeypatch.setattr("awq.quantize.run.source.free_memory", lambda device: 1000)
    assert "too large" in awq("quantize", source, tmp_path / "streamed", *arguments)[2]
    assert contents(tmp_path / "streamed") == contents(tmp_path / "whole")


def test_more_samples_than_the_text_has_take_no_more_disk(awq, source, tmp_path):
    (tmp_path / "short.txt").write_text("a river ran under a bridge of stone")
    assert (
        awq("quantize", source, tmp_path / "out", "--calib", tmp_path / "short.txt", *SMALL, "--samples", 10**12)[0]
        == 0
    )


def test_an_empty_name_for_the_output(refused, source):
    assert "name is empty" in refused("quantize", source, "")


def test_a_source_without_a_tokenizer_is_pointed_out(awq, tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "source")
    status, _, err = awq("quantize", tmp_path / "source", tmp_path / "out", *SMALL, "--seq-len", 4)
    assert status == 0 and "has no tokenizer" in err


def test_data_options_without_data(refused, source, tmp_path):
    assert "--calib" in refused("quantize", source, tmp_path / "out", "--split", "test")


def test_a_missing_model(refused, tmp_path, monkeypatch):
    assert "There is no folder" in refused("quantize", tmp_path / "nothing", tmp_path / "out")
    assert "has no config.json" in refused("quantize", tmp_path, tmp_path / "out")

    def not_found(*args, **kwargs):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    assert "the hub gave no model of that name (404" in refused("quantize", "owner/nothing", tmp_path / "out")


def test_a_transformers_that_refuses_this_torch(refused, source, tmp_path, monkeypatch):
    monkeypatch.setattr(skeleton.transformers, "is_torch_available", lambda: False)
    assert "doesn't support torch" in refused("quantize", source, tmp_path / "out")


def test_an_empty_calibration_file(refused, source, tmp_path, no_work):
    (tmp_path / "empty.txt").touch()
    for model in (source, tmp_path / "not fetched yet"):
        assert "empty.txt is empty" in refused("quantize", model, tmp_path / "out", "--calib", tmp_path / "empty.txt")


@pytest.mark.parametrize(("size", "message"), [(128, "128 doesn't divide the 64 inputs of"), (7, "32, 64, 128")])
def test_a_group_size_that_does_not_fit(refused, source, tmp_path, no_work, size, message):
    assert message in refused("quantize", source, tmp_path / "out", "--group-size", size)


def test_an_already_quantized_model(refused, quantized, tmp_path):
    assert "already quantized" in refused("quantize", quantized, tmp_path / "out")


@pytest.mark.parametrize("keep", [0, 100, -1])
def test_a_truncated_checkpoint(refused, source, checkpoint, tmp_path, keep):
    dense = shutil.copytree(source, tmp_path / "dense")
    for path in (dense / "model.safetensors", checkpoint / "model.safetensors"):
        path.write_bytes(path.read_bytes()[:keep])
    assert "model.safetensors is truncated" in refused("quantize", dense, tmp_path / "out")
    assert "model.safetensors is truncated" in refused("generate", checkpoint, "--prompt", "a")


def test_an_unusable_output_fails_before_the_work(refused, source, checkpoint, tmp_path, no_work):
    dense = shutil.copytree(source, tmp_path / "dense")
    assert "--overwrite" in refused("quantize", dense, checkpoint)
    assert "won't overwrite" in refused("quantize", dense, dense, "--overwrite")
    assert "Can't write" in refused("quantize", dense, dense / "config.json" / "out")


def test_overwrite_replaces_a_checkpoint(awq, source, checkpoint):
    assert awq("quantize", source, checkpoint, *SMALL, "--group-size", -1, "--overwrite")[0] == 0
    assert load(checkpoint).model.model.layers[0].mlp.down_proj.group_size == 128


def test_a_disk_without_room_fails_before_the_work(refused, source, tmp_path, monkeypatch, no_work):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "No space for" in refused("quantize", source, tmp_path / "out")


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_is_full_at_once_leaves_nothing(refused, source, text_file, tmp_path):
    with files_limited_to(20_000):
        assert "Can't write" in refused("quantize", source, tmp_path / "new" / "out", "--calib", text_file, *SMALL)


def test_a_disk_that_fills_at_the_end_keeps_the_old_checkpoint_and_the_work(awq, source, checkpoint, text_file):
    command, before = (
        ["quantize", source, checkpoint, "--calib", text_file, *SMALL, "--overwrite"],
        contents(checkpoint),
    )
    with files_limited_to(150_000):
        status, _, err = awq(*command)
    assert status == 1 and "Can't write" in err and contents(checkpoint) == before
    status, _, err = awq(*command)
    assert status == 0 and "Resuming after 2 of 2 blocks" in err


@pytest.fixture
def signal_while_writing(monkeypatch):
    def arrange(number):
        write = save.write_tensors
        monkeypatch.setattr(save, "write_tensors", lambda *args: (write(*args), signal.raise_signal(number)))

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    yield arrange
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_leaves_the_old_checkpoint_and_says_how_to_go_on(
    awq, source, checkpoint, text_file, signal_while_writing
):
    signal_while_writing(signal.SIGINT)
    before = contents(checkpoint)
    status, _, err = awq("quantize", source, checkpoint, "--calib", text_file, *SMALL, "--overwrite")
    assert status == 130 and "The same command goes on" in err and contents(checkpoint) == before


def test_kill_leaves_only_the_state(awq, source, text_file, tmp_path, signal_while_writing):
    signal_while_writing(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        awq("quantize", source, tmp_path / "out", "--calib", text_file, *SMALL)
    assert list(tmp_path.glob("*/*")) == [tmp_path / "out.partial" / "awq-state"]
