"""One rule for quantize, convert and save_quantized: all that the source holds reaches the output, or is refused."""

import json
import os
import shutil
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import contents, editing_json, editing_tensors, load, logits, read_tensors, relative_error
from support.foreign import model_of, twins
from support.tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer

from awq import AutoAWQForCausalLM
from awq.checkpoint.output import Output
from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError
from awq.hf import load as loading
from awq.hf.text.tokenizer import load_tokenizer
from awq.support.sizes import size

SMALL = ["--samples", 2, "--seq-len", 16, "--effort", "fast"]
SIDE_FILES = {
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "tekken.json": b"{}",
    "modules.json": b"[]",
    "1_Pooling/config.json": b'{"pooling_mode_lasttoken": true}',
    "2_Dense/model.safetensors": b"\xef\xbb\xbf is no BOM here",
    "model_mtp.safetensors": b"",
    "LICENSE": b"Yours.",
    "tokenization_own.py": b"raise SystemExit",
}
NOT_THE_MODELS = (
    ".env",
    ".git/config",
    "consolidated.safetensors",
    "onnx/model.onnx",
    "checkpoint-5/a",
    "optimizer.pt",
)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def by_api(source, out, tokenizer=None, **loading):
    model = AutoAWQForCausalLM.from_pretrained(source, **loading)
    model.quantize(tokenizer, calib_data=token_ids(4, 16), max_calib_samples=2, effort="fast", device="cpu")
    model.save_quantized(out)
    return model


@pytest.fixture
def quantize(awq, text_file):
    def run(source, out, *more):
        status, _, logged = awq("quantize", source, out, "--calib", text_file, *SMALL, *more)
        assert status == 0, logged
        return logged

    return run


@pytest.fixture
def every_output(awq, quantize, tmp_path):
    """What each way of writing makes of a source."""

    def run(source):
        quantize(source, tmp_path / "command")
        by_api(source, tmp_path / "api", tiny_tokenizer())
        load(tmp_path / "api").save_quantized(tmp_path / "again")
        for format in ("compressed-tensors", "dense"):
            assert awq("convert", tmp_path / "command", tmp_path / format, "--format", format)[0] == 0
        return [tmp_path / name for name in ("command", "api", "again", "compressed-tensors", "dense")]

    return run


def add_head(folder, prefix, **settings):
    """A copy of the last block, as a further one."""
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        config.update(settings)
        last = "model.layers.1."
        head = {key.replace(last, prefix): value.clone() for key, value in tensors.items() if key.startswith(last)}
        tensors.update(head)
    return head


@pytest.mark.parametrize(
    ("model_type", "prefix", "settings"),
    [("llama", "mtp.layers.0.", {}), ("deepseek_v3", "model.layers.2.", {"num_nextn_predict_layers": 1})],
)
def test_prediction_heads_are_carried_and_listed_as_skipped(
    every_output, tmp_path, monkeypatch, model_type, prefix, settings
):
    monkeypatch.setattr(loading, "MAX_READ_CARRIED", 0 if settings else 10**9)
    head = add_head(source := save_tiny(tmp_path / "source", model_of(model_type)), prefix, **settings)
    outputs = every_output(source)
    AutoModelForCausalLM.from_pretrained(outputs[0]).save_pretrained(tmp_path / "by transformers")
    for out in (*outputs, tmp_path / "by transformers"):
        torch.testing.assert_close({key: read_tensors(out)[key] for key in head}, head, rtol=0, atol=0)
    skipped = Checkpoint(outputs[0]).quant_config().recipe.skipped
    assert all(any(name in key for name in skipped) for key in head if head[key].dim() == 2)
    assert not any(name in key for name in skipped for key in read_tensors(outputs[0]) if key.endswith("qweight"))


def test_a_head_in_a_file_of_its_own_is_listed_as_skipped(quantize, tmp_path):
    source = save_tiny(tmp_path / "source")
    save_file({"mtp.fc.weight": torch.ones(8, 8)}, source / "mtp.safetensors")
    quantize(source, tmp_path / "out")
    assert Checkpoint(tmp_path / "out").quant_config().recipe.skipped == ("mtp.fc",)


def test_a_further_layer_that_nothing_announces_is_refused(refused, tmp_path):
    add_head(source := save_tiny(tmp_path / "source"), "model.layers.2.")
    assert "model.layers.2." in refused("quantize", source, tmp_path / "out")


def test_a_head_that_another_tool_quantized_changes_format_with_the_rest(awq, tmp_path):
    packed, dense = twins(tmp_path)
    for folder in (packed, dense):
        add_head(folder, "model.mtp_layers.0.")
    assert awq("convert", packed, tmp_path / "other", "--format", "compressed-tensors")[0] == 0
    assert awq("convert", tmp_path / "other", tmp_path / "back", "--format", "dense")[0] == 0
    assert "model.mtp_layers.0.mlp.up_proj.weight_packed" in read_tensors(tmp_path / "other")
    torch.testing.assert_close(read_tensors(tmp_path / "back"), read_tensors(dense), rtol=0, atol=0)


def test_every_side_file_is_copied_and_nothing_that_is_not_the_models(every_output, tmp_path):
    source = write(save_tiny(tmp_path / "source"), SIDE_FILES | dict.fromkeys(NOT_THE_MODELS, b"no"))
    save_tiny(source / "an earlier output")
    for out in every_output(source):
        found = contents(out)
        assert {name: found.get(str(Path(name))) for name in SIDE_FILES} == SIDE_FILES
        assert not any((out / name).exists() for name in (*NOT_THE_MODELS, "an earlier output"))


def test_the_calibration_text_and_the_output_may_lie_in_the_source(quantize, text_file, tmp_path):
    source = save_tiny(tmp_path / "source")
    quantize(source, source / "out", "--calib", shutil.copy(text_file, source / "private.txt"))
    assert contents(source / "out").keys() == {"README.md", *contents(save_tiny(tmp_path / "plain"))}


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
@pytest.mark.parametrize(
    ("name", "target"), [("tokenizer.model", "secrets/key"), ("assets", "secrets"), ("notes", "source/.git/config")]
)
def test_a_link_out_of_the_source_is_refused(refused, tmp_path, name, target):
    source = save_tiny(write(tmp_path, {"secrets/key": b"mine", "source/.git/config": b"a token"}) / "source")
    (source / name).symlink_to(tmp_path / target)
    assert f"{name} of" in refused("quantize", source, tmp_path / "out")


def test_a_file_that_vanishes_before_saving_is_named(tmp_path):
    model = by_api(source := write(save_tiny(tmp_path / "source"), SIDE_FILES), tmp_path / "first")
    (source / "modules.json").unlink()
    with pytest.raises(CheckpointError, match=r"has lost modules\.json"):
        model.save_quantized(tmp_path / "second")


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_chat_template_is_found_and_kept(tmp_path, name):
    source = write(save_tiny(tmp_path / "source"), {name: b'{"chat_template": "theirs"}'})
    by_api(source, tmp_path / "out", tiny_tokenizer())
    assert load_tokenizer(Checkpoint(tmp_path / "out")).chat_template == "theirs"


def test_the_sources_files_never_contradict_a_changed_tokenizer(tmp_path):
    source = write(save_tiny(tmp_path / "source"), {"special_tokens_map.json": b'{"pad_token": "<pad>"}'})
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<blank>"})
    by_api(source, tmp_path / "out", tokenizer)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").pad_token == "<blank>"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("older_spelling", [False, True])
def test_settings_given_on_loading_are_saved(tmp_path, older_spelling):
    source = save_tiny(tmp_path / "source", tiny_model(rope_theta=500.0))
    with editing_json(source / "config.json") as config:
        if older_spelling:
            config.pop("rope_parameters", None)
            config.update(rope_theta=500.0, rope_scaling={"type": "linear", "factor": 2.0})
    model = by_api(source, tmp_path / "out", rope_scaling=dict(YARN), max_position_embeddings=96)
    loaded = load(tmp_path / "out")
    expected = tiny_model(rope_theta=500.0, rope_scaling=dict(YARN), max_position_embeddings=96).model.rotary_emb
    assert torch.equal(loaded.model.model.rotary_emb.inv_freq, expected.inv_freq)
    assert loaded.config.max_position_embeddings == 96 and relative_error(logits(loaded), logits(model)) < 1e-5

    AutoAWQForCausalLM.from_quantized(tmp_path / "out", rope_theta=70.0).save_quantized(tmp_path / "again")
    expected = tiny_model(rope_theta=70.0, rope_scaling=dict(YARN), max_position_embeddings=96).model.rotary_emb
    assert torch.equal(load(tmp_path / "again").model.model.rotary_emb.inv_freq, expected.inv_freq)


def test_a_setting_of_the_language_part_is_saved_there_alone(tmp_path):
    source = save_tiny(tmp_path / "source", model_of("llava"))
    by_api(source, tmp_path / "out", max_position_embeddings=96)
    before, after = (Checkpoint(folder).config for folder in (source, tmp_path / "out"))
    before["text_config"]["max_position_embeddings"] = 96
    assert {key: value for key, value in after.items() if key != "quantization_config"} == before


def test_edits_to_a_model_that_is_split_over_devices_are_kept(source, tmp_path):
    model = AutoAWQForCausalLM.from_pretrained(source, device_map={"": "cpu", "model.layers.0": "disk"})
    model.model.lm_head.weight[5] = 7
    model.quantize(calib_data=token_ids(2, 16), effort="fast", device="cpu")
    assert (model.model.lm_head.weight[5] == 7).all()


def test_each_card_describes_the_files_beside_it(every_output, quantize, tmp_path):
    source = write(save_tiny(tmp_path / "source"), {"README.md": b"---\nlicense: mit\n---\n# Theirs"})
    add_head(source, "mtp.layers.0.")
    formats = ["AWQ GEMM"] * 3 + ["compressed-tensors", "dense"]
    for out, format in zip(every_output(source), formats, strict=True):
        card = (out / "README.md").read_text(encoding="utf-8")
        assert f"| Weights | {size((out / 'model.safetensors').stat().st_size)}" in card
        assert f"| Format | {format} |" in card and "license: mit" in card and ("KL" in card) == (format != "dense")
        assert (out / "README.source.md").read_bytes() == (source / "README.md").read_bytes()
    logged = quantize(source, tmp_path / "logged")
    after, before = (size((folder / "model.safetensors").stat().st_size) for folder in (tmp_path / "logged", source))
    assert f"take {after}, down from {before}" in logged


@pytest.mark.parametrize(
    ("edit", "kept_in"),
    [(lambda card: card + "My notes.", "README.md"), (lambda card: "My notes." + card, "README.edited.md")],
)
def test_overwriting_renews_the_card_and_keeps_what_the_user_wrote(quantize, source, tmp_path, edit, kept_in):
    quantize(source, out := tmp_path / "out")
    (out / "README.md").write_text(edit((out / "README.md").read_text("utf-8")), "utf-8")
    for _ in range(2):
        quantize(source, out, "--group-size", 32, "--overwrite")
        assert "| Group size | 32 |" in (out / "README.md").read_text("utf-8")
        assert (out / kept_in).read_text("utf-8").count("My notes.") == 1


def test_overwriting_leaves_no_card_of_another_model(awq, checkpoint, tmp_path):
    assert awq("convert", twins(tmp_path)[0], checkpoint, "--format", "awq", "--overwrite")[0] == 0
    assert not (checkpoint / "README.md").exists()


def test_overwriting_drops_the_old_sources_files_and_none_of_the_users(quantize, source, tmp_path):
    quantize(write(save_tiny(tmp_path / "first"), SIDE_FILES), out := tmp_path / "out")
    mine = {"LICENSE": b"Edited.", "notes.txt": b"mine", "1_Pooling/mine": b"too", "README.md": b"# My own"}
    write(out, mine)
    quantize(write(save_tiny(tmp_path / "second"), {"notes.txt": b"theirs"}), out, "--overwrite")
    assert (out / "notes.new.txt").read_bytes() == b"theirs" and "KL" in (out / "README.new.md").read_text("utf-8")
    quantize(source, out, "--overwrite")
    assert {name: (out / name).read_bytes() for name in mine} == mine
    assert not any((out / name).exists() for name in ("notes.new.txt", "2_Dense", *SIDE_FILES.keys() - mine.keys()))


def test_a_kill_at_any_moment_leaves_the_users_files_in_place_and_no_mixture(checkpoint, tmp_path, monkeypatch):
    """The disk is copied after each rename, which is all that a kill could leave."""
    new = load(twins(tmp_path / "other")[0])
    mine, work, moments = {"notes.txt": b"mine", "runs/1/log": b"too"}, tmp_path / "work", []
    write(shutil.copytree(checkpoint, work / "out"), mine)
    wholes = [logits(load(checkpoint)), logits(new)]

    def watched(path, move, target):
        move(path, target)
        moments.append(shutil.copytree(work, tmp_path / f"moment{len(moments)}") / "out")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", partialmethod(watched, Path.rename))
        new.save_quantized(work / "out", shard_size="100KB", overwrite=True)
    assert len(moments) > 10
    for out in moments:
        assert {name: (out / name).read_bytes() for name in mine} == mine
        if any(out.glob("model.safetensors*")):
            assert any(torch.equal(logits(load(out)), whole) for whole in wholes)
        Output(out, overwrite=True)
        assert any(torch.equal(logits(load(out)), whole) for whole in wholes) and list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("had_arrived", [False, True])
def test_a_swap_that_the_first_release_left_half_done_is_finished(checkpoint, tmp_path, had_arrived):
    write(shutil.copytree(checkpoint, tmp_path / "out.partial" / "awq-old"), {"notes.txt": b"mine"})
    if had_arrived:
        shutil.copytree(checkpoint, tmp_path / "out")
    Output(tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == contents(checkpoint) | {"notes.txt": b"mine"}
    assert not (tmp_path / "out.partial").exists()


def test_the_manifest_names_no_file_outside_the_output(quantize, source, checkpoint, tmp_path):
    empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    (tmp_path / "theirs").touch()
    (checkpoint / ".awq-files.json").write_text(json.dumps({"../theirs": empty, str(tmp_path / "theirs"): empty}))
    quantize(source, checkpoint, "--overwrite")
    assert (tmp_path / "theirs").exists()
