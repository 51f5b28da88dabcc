"""`awq quantize`, `awq convert` and `awq eval` with GGUF files."""

import json
import shutil
import struct
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from support.checkpoints import contents, editing_json, editing_tensors, load, logits, relative_error
from support.gguf_models import read_back, save_source
from support.runs import divergence, quantize_folder, stop_at_the_second_block
from support.tiny import prose, save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.cli import main
from awq.errors import CheckpointError, InputError
from awq.formats.plain import QuantizedWeight
from awq.gguf import reader
from awq.gguf.convert import as_blocks
from awq.gguf.description import describe
from awq.gguf.writer import write_gguf
from awq.hf.load import load_model
from awq.quant.blocks import TYPES
from awq.quantize.report.page import render

SMALL = ["--samples", 4, "--seq-len", 32]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(prose(0), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def original(source):
    return load_model(Checkpoint(source), "cpu", torch.float32)


@pytest.fixture(scope="module")
def made(source, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("made") / "out.gguf"
    assert main(list(map(str, ["quantize", source, out, "--calib", text, *SMALL]))) == 0
    return out


@pytest.fixture
def awq(capsys):
    def awq(*words):
        status = main(list(map(str, words)))
        return status, "".join(capsys.readouterr())

    return awq


@pytest.fixture
def quantize(awq, source, text):
    return lambda out, *more: awq("quantize", source, out, "--calib", text, *SMALL, *more)


def types_in(path, library):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in library.GGUFReader(path).tensors}


def test_the_suffix_alone_gives_the_usual_mix_and_a_card(made, library):
    types = types_in(made, library)
    roles = ("output", "blk.0.attn_q", "blk.1.attn_v", "blk.0.ffn_down", "blk.0.attn_norm")
    assert [types[role] for role in roles] == ["Q6_K", "Q4_K", "Q6_K", "Q5_0", "F32"]
    assert sorted(path.name for path in made.parent.iterdir()) == ["out.gguf", "out.md"]
    card = made.with_suffix(".md").read_text()
    assert "# tiny in Q4_K_M" in card and "KL divergence" in card and "llama-server" in card
    assert str(made.parents[1]).encode() not in made.read_bytes() + card.encode()


@pytest.mark.parametrize(("mix", "effort"), [("Q2_K", "default"), ("Q3_K_M", "fast"), ("IQ4_XS", "best")])
def test_the_verdict_is_the_files(source, original, mix, effort, device, tmp_path):
    result = quantize_folder(source, out := tmp_path / "out.gguf", device, 4, effort, format="gguf", gguf_type=mix)
    found = divergence(read_back(out, original), original, torch.cat(result.samples.held_out))
    assert result.evaluation.kl == pytest.approx(found, rel=0.01)
    assert all(layer.error < layer.baseline for layer in result.layers)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"intermediate_size": 256}), ("mixtral", {"num_local_experts": 2, "intermediate_size": 96})],
)
def test_a_size_is_filled_and_beats_the_mix_of_that_size(family, settings, device, library, tmp_path):
    source = save_source(tmp_path / "source", family, hidden_size=256, head_dim=64, **settings)
    mixed = quantize_folder(source, tmp_path / "mixed.gguf", device, format="gguf", gguf_type="Q3_K_M")
    chosen = quantize_folder(source, out := tmp_path / "chosen.gguf", device, format="gguf", size=mixed.quantized_bytes)
    assert 0.97 * mixed.quantized_bytes <= out.stat().st_size <= mixed.quantized_bytes
    assert chosen.evaluation.kl < 0.85 * mixed.evaluation.kl
    types = types_in(out, library)
    assert types["blk.0.attn_v"] != types["blk.0.attn_q"] and types["blk.0.attn_v"] in render(chosen)


def test_rows_that_no_block_divides_and_a_whole_head_stay_as_they_are(llama_cpp, library, tmp_path):
    source = save_source(tmp_path / "source", dtype=torch.bfloat16, intermediate_size=80)
    result = quantize_folder(source, out := tmp_path / "out.gguf", samples=2, format="gguf", head_bits=16)
    types, ids = types_in(out, library), token_ids(1, 16)
    assert [types[role] for role in ("token_embd", "output", "blk.1.ffn_down", "blk.1.ffn_up")] == ["BF16"] * 3 + [
        "Q5_0"
    ]
    assert "blocks of 32" in result.skipped["model.layers.1.mlp.down_proj"]
    ours = read_back(out, load_model(Checkpoint(source), "cpu", torch.float32))
    assert relative_error(llama_cpp.logits(out, ids), logits(ours, ids)) < 0.03


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.gguf", "--gguf-type Q9", "must be Q2_K_S, Q2_K"),
        ("a.gguf", "--gguf-type q4_k --size 1MB", "Leave one out"),
        ("a.gguf", "--bits 3", "give --gguf-type or --size"),
        ("a.gguf", "--scheme w4a8", "give --gguf-type or --size"),
        ("a.gguf", "--size 100KB", "smallest size that can be met"),
        ("a", "--gguf-type Q4_0", "doesn't end in .gguf"),
        ("a", "--gguf-type Q4_0 --format awq", "needs the format gguf"),
    ],
)
def test_wrong_options_are_named(quantize, out, options, message, tmp_path):
    status, said = quantize(tmp_path / out, *options.split())
    assert status == 1 and message in said and not list(tmp_path.iterdir())


def test_other_models_and_other_uses_are_refused(awq, source, made, tmp_path):
    status, said = awq("quantize", save_tiny(tmp_path / "opt", tiny_model("opt")), tmp_path / "out.gguf")
    assert status == 1 and "a opt model. It knows llama, mistral" in said
    assert "which only llama.cpp runs" in awq("generate", made, "--prompt", "a")[1]
    with pytest.raises(InputError, match="awq quantize MODEL OUT"):
        AutoAWQForCausalLM.from_pretrained(source).quantize(format="gguf")


@pytest.mark.parametrize("options", ["--gguf-type IQ4_XS", "--size 5bpw"])
def test_a_resumed_run_writes_the_same_bytes(quantize, source, text, options, device, tmp_path):
    more = ["--device", device, *options.split()]
    quantize(tmp_path / "unbroken" / "out.gguf", *more)
    stop_at_the_second_block([source, out := tmp_path / "resumed" / "out.gguf", "--calib", text, *SMALL, *more])
    assert not out.exists() and "An unfinished run" in quantize(out, "--gguf-type", "Q8_0")[1]
    assert "Resuming after 1 of 2 blocks" in quantize(out, *more)[1]
    assert contents(out.parent) == contents(tmp_path / "unbroken")


def test_a_kill_while_publishing_is_mended_by_the_same_command(quantize, made, tmp_path, monkeypatch):
    work, moments = tmp_path / "work", []

    def watched(path, move, target):
        is_final = target.parent == work
        moments.extend([shutil.copytree(work, tmp_path / f"{len(moments)}")] if is_final else [])
        move(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", partialmethod(watched, Path.replace))
        quantize(work / "out.gguf")
    assert len(moments) == 2
    for moment in moments:
        assert "Resuming after 2 of 2" in quantize(moment / "out.gguf")[1] and contents(moment) == contents(made.parent)


def test_no_file_of_the_users_is_lost(quantize, made, tmp_path):
    (out := tmp_path / "out.gguf").write_text("my notes")
    assert "isn't a GGUF file" in quantize(out, "--overwrite")[1] and out.read_text() == "my notes"
    shutil.copy(made, out)
    assert "replace it with --overwrite" in quantize(out)[1]
    out.with_suffix(".md").write_text("my card")
    assert quantize(out, "--overwrite", "--effort", "fast")[0] == 0 and out.read_bytes() != made.read_bytes()
    assert out.with_suffix(".md").read_text() == "my card" and "Q4_K_M" in (tmp_path / "out.new.md").read_text()
    out.with_suffix(".md").write_text(made.with_suffix(".md").read_text() + "my remark\n")
    quantize(out, "--overwrite", "--effort", "fast")
    assert "| fast |" in (card := out.with_suffix(".md").read_text()) and card.endswith("my remark\n")


@pytest.mark.parametrize(
    ("family", "options", "kind"),
    [
        ("llama", {"format": "awq"}, "Q4_1"),
        ("qwen2_moe", {"group_size": -1, "format": "compressed-tensors"}, "Q4_1"),
        ("gpt2", {"bits": 5, "head_bits": 6}, "Q5_1"),
    ],
)
def test_a_checkpoint_is_converted_with_its_codes(family, options, kind, awq, llama_cpp, library, tmp_path):
    source, ids = save_source(tmp_path / "source", family, dtype=torch.bfloat16), token_ids(1, 16)
    quantize_folder(source, tmp_path / "checkpoint", samples=2, **options)
    assert awq("convert", tmp_path / "checkpoint", out := tmp_path / "out.gguf")[0] == 0
    assert types_in(out, library)["blk.1.attn_output"] == kind
    expected = logits(load(tmp_path / "checkpoint"), ids)
    assert relative_error(llama_cpp.logits(llama_cpp.requantized(out, "F32"), ids), expected) < 2e-3


def test_what_needs_rounding_again_is_not_converted(awq, tmp_path):
    quantize_folder(source := save_source(tmp_path / "source"), tmp_path / "w4a8", samples=2, scheme="w4a8")
    assert "is not quantized" in awq("convert", source, tmp_path / "out.gguf")[1]
    assert (
        "without rounding again: its weights are for transformed"
        in awq("convert", tmp_path / "w4a8", tmp_path / "out.gguf")[1]
    )
    assert not list(tmp_path.glob("out*"))
    weight = QuantizedWeight.random(8, 64, 64)
    cases = {
        "activation order": replace(weight, input_order=torch.arange(64).flip(0).int()),
        "groups of 16": QuantizedWeight.random(8, 64, 16),
        "don't fit fp16": replace(weight, scales=weight.scales.float() * 1e-6),
        "reach further": QuantizedWeight.random(8, 64, 64, bits=8),
    }
    for message, each in cases.items():
        with pytest.raises(CheckpointError, match=message):
            as_blocks("layer", each, TYPES["Q8_0" if each.bits == 8 else "Q4_1"])


def test_eval_scores_ours_beside_llama_cpps_own(awq, source, original, made, text, llama_cpp, tmp_path):
    description = describe(Checkpoint(source), original)
    tensors = (slot.arrange((), None, original.get_parameter) for slot in description.slots)
    write_gguf(dense := tmp_path / "dense.gguf", description, "Q8_0", {}, tensors)
    theirs = llama_cpp.requantized(dense, "Q4_K_M")
    status, said = awq("eval", dense, made, theirs, "--reference", source, "--text", text, *SMALL, "--json")
    rows = json.loads(next(line for line in said.splitlines() if line.startswith("[{")))
    assert status == 0 and rows[0]["kl"] < 1e-6 and 0 < rows[1]["kl"] < 0.6 * rows[2]["kl"]
    assert rows[2]["weight_bytes"] == theirs.stat().st_size


def test_a_split_file_with_its_own_head_and_no_padding_is_read(library, tmp_path):
    source = save_source(tmp_path / "source", tie_word_embeddings=True)
    tied = load_model(Checkpoint(source), "cpu", torch.float32)
    tensors = {
        slot.name: slot.arrange((), None, tied.get_parameter) for slot in describe(Checkpoint(source), tied).slots
    }
    tensors |= {
        "output.weight": 2 * tensors["token_embd.weight"],
        "token_embd.weight": tensors["token_embd.weight"][:-8],
    }
    writer = library.GGUFWriter(tmp_path / "a.gguf", "llama", split_max_tensors=20)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.glob("*.gguf"))
    torch.testing.assert_close(logits(read_back(first, tied)), 2 * logits(tied))
    second.unlink()
    with pytest.raises(CheckpointError, match=r"There is no file .*00002"):
        read_back(first, tied)


def test_a_wrong_file_is_named(made, original, tmp_path, monkeypatch):
    whole, path = made.read_bytes(), tmp_path / "wrong.gguf"
    endless = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + struct.pack("<IIQ", 9, 0, 2**60)
    nested = endless[:-12] + struct.pack("<IQ", 9, 1) * 5000
    for data in (b"", b"<html>" * 9, whole[:100], whole[:-1], endless, nested):
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=r"Can't read .* as GGUF"):
            read_back(path, original)
    path.write_bytes(whole[:-64] + b"\xff" * 64)
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        read_back(path, original)
    others = {"lacks blk.2": {"num_hidden_layers": 3}, "holds blk.1": {"num_hidden_layers": 1}, "in the shape": {}}
    for message, settings in others.items():
        with pytest.raises(CheckpointError, match=f"doesn't match the reference: it .*{message}"):
            read_back(made, tiny_model(attention_bias=True, mlp_bias=True, **settings))
    monkeypatch.setattr(reader, "MAX_HEADER_VALUES", 1000)
    with pytest.raises(CheckpointError, match="more than 1,000 values"):
        read_back(made, original)


def test_weights_that_overflow_a_block_stop_the_run(source, tmp_path):
    with editing_tensors(shutil.copytree(source, tmp_path / "source")) as tensors:
        tensors["lm_head.weight"][3, 5] = 1e12
    with pytest.raises(InputError, match="too large for fp16"):
        quantize_folder(tmp_path / "source", tmp_path / "out.gguf", samples=2, format="gguf")


def test_a_head_that_the_config_wrongly_ties_is_not_dropped(awq, tmp_path):
    quantize_folder(source := save_source(tmp_path / "source"), checkpoint := tmp_path / "checkpoint", samples=2)
    for folder in (source, checkpoint):
        with editing_json(folder / "config.json") as config:
            config["tie_word_embeddings"] = True
    for words in (["quantize", source, "--head-bits", 16], ["convert", checkpoint]):
        assert "their weights differ" in awq(*words, tmp_path / "out.gguf")[1]
