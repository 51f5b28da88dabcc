import pytest
import torch
from support.checkpoints import load, logits
from support.corpora import as_csv, saved
from support.tiny import prose, save_tiny, tiny_model, tiny_tokenizer
from torch.nn import functional

from awq.errors import InputError
from awq.evaluate import evaluate


def test_the_figures_match_their_definitions(quantized, source, text_file, device):
    result = evaluate(quantized, source, text_file, samples=3, seq_len=100, device=device)
    input_ids = torch.tensor(tiny_tokenizer()(prose(0)).input_ids[:300]).view(3, 100)
    ours, theirs = (logits(model, input_ids)[:, :-1].flatten(0, 1) for model in (load(quantized), tiny_model()))
    kl = functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    perplexities = [functional.cross_entropy(each, input_ids[:, 1:].flatten()).exp().item() for each in (ours, theirs)]
    tolerance = 1e-3 if device == "cpu" else 0.05
    assert result.tokens == 297
    assert result.kl == pytest.approx(kl.item(), rel=tolerance)
    assert result.top1 == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(), abs=tolerance)
    assert [result.perplexity, result.reference_perplexity] == pytest.approx(perplexities, rel=tolerance)


def test_a_model_is_no_distance_from_itself_and_short_text_is_counted(source, tmp_path, caplog):
    (tmp_path / "short.txt").write_text("x" * 129)  # one token more than the context
    result = evaluate(source, source, tmp_path / "short.txt")
    assert (result.kl, result.top1, result.tokens) == (0, 1, 127)
    assert "context is 128" in caplog.text and "only 129 of the 2048 tokens" in caplog.text


def test_an_unrelated_reference_is_refused(quantized, text_file, tmp_path):
    with pytest.raises(InputError, match="vocabulary of 264 tokens"):
        evaluate(quantized, save_tiny(tmp_path, tiny_model(vocab_size=320)), text_file)


def test_samples_fit_the_shorter_context(source, text_file, tmp_path):
    short = save_tiny(tmp_path, tiny_model("gpt2", max_position_embeddings=16))
    assert evaluate(short, source, text_file, samples=2, seq_len=32).tokens == 30


def test_any_corpus_can_be_scored(quantized, source, text_file, tmp_path):
    table = saved(tmp_path / "test.csv", as_csv([{"id": 1, "story": prose(0)}]))
    options = {"samples": 2, "seq_len": 50}
    expected = evaluate(quantized, source, text_file, **options)
    assert evaluate(quantized, source, table.parent, split="test", text_column="story", **options) == expected
    assert evaluate(quantized, source, [tiny_tokenizer()(prose(0)).input_ids], **options) == expected


def test_models_given_the_wrong_way_round_are_noticed(quantized, source, text_file, caplog):
    evaluate(source, quantized, text_file, samples=1, seq_len=8)
    assert "wrong way round" in caplog.text


def test_a_mistyped_path_fails_before_a_model_is_fetched():
    with pytest.raises(InputError, match=r"no file or folder gone\.txt"):
        evaluate("./no/model", "./no/model", "gone.txt")
