import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import huggingface_hub
import pytest
from support.checkpoints import contents, editing_json, load
from support.tiny import tiny_tokenizer

from awq.cli import main
from awq.models import save, skeleton
from awq.quantize import pipeline

SMALL = ["--samples", 4, "--seq-len", 32]


@pytest.fixture
def awq(capsys):
    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def refused(awq, tmp_path):
    """The command must fail with one message, print no result, and change no file."""

    def run(*arguments, status=1):
        before = contents(tmp_path)
        found, out, err = awq(*arguments)
        assert (found, out, err.count("awq: error:")) == (status, "", 1)
        assert contents(tmp_path) == before
        message = err.splitlines()[-1]
        assert message.startswith("awq: error:")
        return message

    return run


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(pipeline, "quantize_blocks", lambda *_: pytest.fail("should fail before the long work"))


@pytest.mark.parametrize("self_written", [False, True])
def test_quantize_eval_generate(awq, source, text_file, tmp_path, device, self_written):
    calib = [] if self_written else ["--calib", text_file]
    status, out, err = awq("quantize", source, tmp_path / "out", *calib, "--samples", 8, "--device", device)
    assert (status, out) == (0, "")
    assert "2/2" in err and "Saved" in err

    status, out, _ = awq("eval", tmp_path / "out", "--reference", source, "--text", text_file, *SMALL, "--json")
    result = json.loads(out)
    assert status == 0 and 0 < result["kl"] < 0.2 and 0.5 < result["top1"] <= 1
    assert result["perplexity"] == pytest.approx(result["reference_perplexity"], rel=0.3)

    status, out, _ = awq("generate", tmp_path / "out", "--prompt", "a river", "--max-new-tokens", 12)
    assert status == 0 and out.strip()


@pytest.mark.parametrize(("template", "prompt"), [(None, "a river"), ("[{{ messages[0].content }}]", "[a river]")])
def test_generate_prints_the_models_answer_alone(awq, checkpoint, template, prompt):
    tokenizer, model = tiny_tokenizer(), load(checkpoint, "auto")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(checkpoint)
    input_ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    answer = tokenizer.decode(model.generate(input_ids, max_new_tokens=9)[0, len(prompt) :], skip_special_tokens=True)
    assert awq("generate", checkpoint, "--prompt", "a river", "--max-new-tokens", 9)[:2] == (0, answer + "\n")


def test_generate_streams_a_model_that_asks_for_beams(awq, checkpoint):
    with editing_json(checkpoint / "generation_config.json") as generation:
        generation["num_beams"] = 4
    assert awq("generate", checkpoint, "--prompt", "a river", "--max-new-tokens", 3)[0] == 0


@pytest.mark.parametrize(
    ("prompt", "message"), [(" ", "prompt is empty"), ("x" * 128, "context holds 128"), ("caf\udce9", "UTF-8")]
)
def test_a_bad_prompt(refused, quantized, prompt, message):
    assert message in refused("generate", quantized, "--prompt", prompt)


def test_a_broken_generation_config_or_chat_template(refused, checkpoint):
    with editing_json(checkpoint / "generation_config.json") as generation:
        generation.update(do_sample=True, temperature=-1.0)
    assert "generation_config.json" in refused("generate", checkpoint, "--prompt", "a")
    (checkpoint / "chat_template.jinja").write_text("{% if")
    assert "chat template fails" in refused("generate", checkpoint, "--prompt", "a")


def test_a_missing_tokenizer(refused, checkpoint):
    (checkpoint / "tokenizer.json").unlink()
    assert "has no tokenizer" in refused("generate", checkpoint, "--prompt", "a")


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


@pytest.mark.parametrize("size", [100, 50_000])
def test_a_disk_that_fills_while_writing(refused, source, checkpoint, text_file, tmp_path, monkeypatch, size):
    save_model = save.save_model

    def limited(*args):
        with files_limited_to(size):
            save_model(*args)

    monkeypatch.setattr(save, "save_model", limited)
    for out in (tmp_path / "new" / "out", checkpoint):
        assert "Can't write" in refused("quantize", source, out, "--calib", text_file, *SMALL, "--overwrite")


@pytest.fixture
def signal_while_writing(monkeypatch):
    def arrange(number):
        save_file = save.save_file
        monkeypatch.setattr(save, "save_file", lambda *a, **k: (save_file(*a, **k), signal.raise_signal(number)))

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    yield arrange
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_leaves_the_old_checkpoint(refused, source, checkpoint, signal_while_writing):
    signal_while_writing(signal.SIGINT)
    assert "Interrupted" in refused("quantize", source, checkpoint, *SMALL, "--overwrite", status=130)


def test_kill_leaves_nothing_behind(awq, source, tmp_path, signal_while_writing):
    signal_while_writing(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        awq("quantize", source, tmp_path / "out", *SMALL)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("arguments", [[], ["quantize", "a", "b", "--samples", "0"], ["generate", "a"]])
def test_bad_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_the_real_process_exits_with_one_line(tmp_path):
    command = [sys.executable, "-m", "awq", "quantize", "a", "b", "--group-size", "7"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
