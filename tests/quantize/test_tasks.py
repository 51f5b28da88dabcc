"""Embedders, scorers, classifiers, encoder-decoders and omni models, from a folder to their outputs."""

import pytest
import torch
import transformers
from support import tasks
from support.checkpoints import editing_json, editing_tensors, load, read_tensors, relative_error
from support.runs import rounded_to_nearest, stop_at_the_second_block
from support.tiny import SETTINGS, prose, save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.cli import main
from awq.errors import InputError
from awq.hf.tasks import Task, run, task_of
from awq.quantize.inputs import sound
from awq.quantize.inputs.batch import Batch, probe_input
from awq.quantize.inputs.framed import UNMASKED, Framer
from awq.quantize.report import verdict
from awq.quantize.report.agreement import agreement

VERDICTS = {
    "embedder": "Cosine similarity",
    "decoder embedder": "Cosine similarity",
    "reranker": "Agreement in order",
    "reward": "Agreement in order",
    "classifier": "Top-1 agreement (of texts)",
    "entailment": "Top-1 agreement (of texts)",
    "tagger": "Top-1 agreement (of tokens)",
    "filler": "Top-1 agreement (of masked tokens)",
    "answerer": "Top-1 agreement (of starts and ends)",
    "t5": "Perplexity",
    "bart": "Perplexity",
    "whisper": "Perplexity",
}


@pytest.fixture
def arguments(tmp_path):
    """Those of a quick run from tmp_path/source, on text or on recordings."""
    (tmp_path / "text.txt").write_text(prose(0, 1500), encoding="utf-8")
    (tmp_path / "speech").mkdir()
    for number in range(10):
        tasks.record(tmp_path / "speech" / f"{number}.WAV", 200 + 300 * number)

    def of(name="", out="out"):
        if name == "whisper":
            pytest.importorskip("soundfile")
        calib = tmp_path / ("speech" if name == "whisper" else "text.txt")
        quickly = ["--samples", "12", "--seq-len", "64", "--device", "cpu"]
        return [str(tmp_path / "source"), str(tmp_path / out), "--calib", str(calib), *quickly]

    return of


@torch.no_grad()
def outputs(model):
    task, ids = task_of(model), token_ids(1, 20, seed=5)
    ids[:, -1] = 2
    return run(model, task, ids, {"input_ids": ids} if task is Task.TEXT_TO_TEXT else probe_input(model, task).extra)


@pytest.mark.parametrize("name", tasks.MODELS)
def test_it_is_quantized_judged_and_loaded_by_its_own_class(name, arguments, tmp_path):
    original, out = tasks.save(name, tmp_path / "source"), tmp_path / "out"
    assert main(["quantize", *arguments(name), "--report", str(tmp_path / "report.html")]) == 0
    card, auto = (out / "README.md").read_text(encoding="utf-8"), tasks.MODELS[name][1]
    assert f"| {VERDICTS[name]}" in card and f"{auto}.from_pretrained" in card
    assert VERDICTS[name].partition(" (")[0] in (tmp_path / "report.html").read_text(encoding="utf-8")

    model = getattr(transformers, auto).from_pretrained(out)
    assert type(model) is type(original) and torch.equal(outputs(model), outputs(load(out).model))
    dense = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    assert not any(part.isdigit() for name in dense for part in name.split("."))
    if outputs(original).numel() > 100:  # a few logits say little
        nearest = relative_error(outputs(rounded_to_nearest(original)), outputs(original))
        assert 0 < relative_error(outputs(model), outputs(original)) < 1.1 * nearest


@pytest.mark.parametrize(("name", "flags"), [("t5", "--bits 3"), ("embedder", "--size 9bpw"), ("whisper", "")])
def test_a_stopped_run_ends_with_the_same_bytes(name, flags, arguments, tmp_path):
    tasks.save(name, tmp_path / "source")
    stop_at_the_second_block([*arguments(name), *flags.split()])
    assert [main(["quantize", *arguments(name, out), *flags.split()]) for out in ("out", "whole")] == [0, 0]
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "whole"), rtol=0, atol=0)


def test_an_encoder_decoder_is_quantized_in_memory_and_generates(tmp_path):
    tasks.save("t5", tmp_path)
    model = AutoAWQForCausalLM.from_pretrained(tmp_path)
    model.quantize(calib_data=[prose(0)], max_calib_samples=4, max_calib_seq_len=32, effort="fast", device="cpu")
    model.save_quantized(tmp_path / "out")
    answers = [
        each.generate(token_ids(2, 9), min_new_tokens=4, max_new_tokens=4) for each in (model, load(tmp_path / "out"))
    ]
    assert answers[0].shape == (2, 5) and torch.equal(*answers)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedder_whose_config_names_a_language_model_is_judged_by_its_embeddings(is_tied, arguments, tmp_path):
    source = save_tiny(tmp_path / "source", tiny_model("qwen3", tie_word_embeddings=is_tied).model)
    tasks.add_pooling(source, "lasttoken")
    with editing_json(source / "config.json") as config:
        config["architectures"] = ["Qwen3ForCausalLM"]
    assert main(["quantize", *arguments(), "--effort", "fast"]) == 0
    assert "Cosine similarity" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert type(transformers.AutoModel.from_pretrained(tmp_path / "out")).__name__ == "Qwen3Model"
    assert load(tmp_path / "out").can_generate() == is_tied


def test_the_remains_of_pretraining_are_kept_and_a_missing_pooler_is_not_made_up(arguments, tmp_path):
    tasks.save("embedder", tmp_path / "source")
    with editing_tensors(tmp_path / "source") as tensors:
        del tensors["pooler.dense.weight"], tensors["pooler.dense.bias"]
        tensors.update({"cls.seq_relationship.bias": torch.ones(2), "embeddings.position_ids": torch.arange(128)[None]})
    assert main(["quantize", *arguments(), "--effort", "fast"]) == 0
    assert "cls.seq_relationship.bias" in read_tensors(tmp_path / "out")
    assert transformers.AutoModel.from_pretrained(tmp_path / "out").pooler is None


@pytest.mark.skipif(transformers.__version__ < "5", reason="its config is spelled for transformers 5")
@torch.no_grad()
def test_an_omni_models_language_part_is_quantized(tmp_path, caplog):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    sound = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "output_dim": 64}
    sight = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    thinker = {
        "text_config": {**SETTINGS, "rope_parameters": rotary},
        "audio_config": sound,
        "vision_config": sight,
        "vision_start_token_id": 263,
    }
    config = transformers.Qwen2_5OmniConfig(enable_audio_output=False, thinker_config=thinker)
    original = transformers.Qwen2_5OmniForConditionalGeneration(config).eval()
    source, out = save_tiny(tmp_path / "source", original), tmp_path / "out"
    assert main(["quantize", str(source), str(out), "--samples", "2", "--seq-len", "16", "--device", "cpu"]) == 0
    packed = [name for name in read_tensors(out) if name.endswith("qweight")]
    assert len(packed) == 14 and all(name.startswith("thinker.model.layers.") for name in packed)
    assert "(text only)" in (out / "README.md").read_text(encoding="utf-8")
    assert relative_error(load(out)(token_ids(1, 9)).logits, original.thinker(token_ids(1, 9)).logits) < 0.3


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("embedder", lambda given: given[:2], "can't write its own calibration text"),
        ("embedder", lambda given: [*given, "--max-kl", "1"], "no KL divergence"),
        ("reward", lambda given: [given[0], f"{given[1]}.gguf", *given[2:]], "only causal language models as GGUF"),
        ("embedder", lambda given: [*given, "--calib", given[3].replace("text.txt", "speech")], "holds recordings"),
    ],
)
def test_what_a_task_rules_out_is_refused_with_the_cause(name, change, cause, arguments, tmp_path, capsys):
    tasks.save(name, tmp_path / "source")
    assert main(["quantize", *change(arguments())]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_texts_are_framed_as_the_tokenizer_frames_them():
    tokenizer, runs = tasks.framing_tokenizer(), [token_ids(3, 200)]
    tokenizer.model_input_names = ["input_ids", "token_type_ids"]
    batches = Framer(tasks.build("reranker"), Task.SCORING, tokenizer).batches(runs)
    assert sorted(batch.ids.shape[1] for batch in batches) == [8 + 32 + 3, 124]
    for ids, extra in batches:
        assert (ids[:, [0, 9, -1]] == torch.tensor([1, 2, 2])).all() and (ids[:, 10:-1] > 2).all()
        assert (extra["token_type_ids"] == (torch.arange(ids.shape[1]) > 9)).all()
    (ids, extra), *_ = Framer(tasks.build("filler"), Task.FILLING, tokenizer).batches(runs)
    assert torch.equal(ids == tokenizer.mask_token_id, extra["labels"] != UNMASKED)
    assert torch.equal(ids.where(extra["labels"] == UNMASKED, extra["labels"])[0, 1:-1], runs[0][0, :32])


@pytest.mark.parametrize(
    ("task", "shape"), [(Task.EMBEDDING, (40, 5, 16)), (Task.SCORING, (40, 1)), (Task.CLASSIFICATION, (40, 3))]
)
def test_the_verdict_passes_the_same_outputs_and_fails_others(task, shape):
    original, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)) + 20
    same, changed = (
        agreement(task, [(Batch(token_ids(40, 5), {}), original, each)], None) for each in (original, other)
    )
    assert all(abs(measure.used) < 1e-4 for measure in same.measures) and not verdict.concerns(same)
    assert verdict.concerns(changed)  # the embeddings all point one way, so their cosine alone would pass


@pytest.mark.parametrize(("rate", "channels"), [(8_000, 1), (44_100, 2)])
def test_a_recording_gives_the_features_of_the_same_sound_at_the_models_rate(rate, channels, tmp_path):
    pytest.importorskip("soundfile")
    model = tasks.save("whisper", tmp_path)
    tasks.record(tmp_path / "a.wav", 440, rate, channels)
    tasks.record(tmp_path / "b.wav", 440, 16_000, 1)
    ours, exact = sound.clips(Checkpoint(tmp_path), model, [tmp_path / "a.wav", tmp_path / "b.wav"], 2)
    assert relative_error(ours["input_features"], exact["input_features"]) < 0.02
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    with pytest.raises(InputError, match=r"Can't read the recording .*a\.wav"):
        sound.clips(Checkpoint(tmp_path), model, [tmp_path / "a.wav"], 2)


def test_a_use_that_doesnt_suit_the_model_names_its_class(arguments, tmp_path, capsys):
    tasks.build("t5").save_pretrained(tmp_path / "source")
    tasks.framing_tokenizer().save_pretrained(tmp_path / "source")
    assert main(["quantize", *arguments(), "--effort", "fast"]) == 0
    with pytest.raises(InputError, match=r"has no T5EncoderModel in it\. Load it with AutoModelForSeq2SeqLM"):
        transformers.T5EncoderModel.from_pretrained(tmp_path / "out")
    assert main(["generate", str(tmp_path / "out"), "--prompt", "a"]) == 1
    assert "takes only causal language models" in capsys.readouterr().err
