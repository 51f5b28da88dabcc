import pytest
import torch
from support.tiny import prose, tiny_model, tiny_tokenizer, token_ids

from awq.corpus import Corpus
from awq.errors import CheckpointError, InputError
from awq.quantize import calibration

TOKENIZER = tiny_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def no_tokenizer():
    raise CheckpointError("no tokenizer")


def prepare(model, data, samples=4, length=8, get_tokenizer=lambda: TOKENIZER, **options):
    corpus = None if data is None else Corpus(data)
    return calibration.prepare(model, get_tokenizer, corpus, samples, length, tiny_model, **options)


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def tokens(batches):
    return [token for row in rows(batches) for token in row]


def test_a_long_sample_is_cut_and_what_follows_is_held_out(model):
    samples = prepare(model, [list(range(100))], get_tokenizer=no_tokenizer)
    assert rows(samples.batches) + rows(samples.held_out) == torch.arange(48).view(6, 8).tolist()
    assert (len(rows(samples.batches)), samples.held_out_origin) == (4, calibration.SAME_SOURCE)


def test_short_samples_are_packed_and_all_calibrate(model, caplog):
    samples = prepare(model, [[1, 2, 3], [], torch.tensor([[4, 5]]), range(6, 12)])
    assert rows(samples.batches) == [list(range(1, 9)), [9, 10, 11]]
    assert "only 11 of the 32 tokens" in caplog.text
    assert samples.held_out_origin == calibration.BUILT_IN
    assert calibration.BUILT_IN_TEXT.read_text("utf-8").startswith(TOKENIZER.decode(tokens(samples.held_out)))


def test_exactly_enough_text_is_no_warning(model, caplog):
    assert torch.equal(torch.cat(prepare(model, token_ids(4, 8)).batches), token_ids(4, 8))
    assert "only" not in caplog.text


def test_with_no_tokenizer_the_end_of_short_text_is_held_out(model):
    samples = prepare(model, [list(range(25))], get_tokenizer=no_tokenizer)
    assert (tokens(samples.batches), rows(samples.held_out)) == (list(range(22)), [[22, 23, 24]])
    with pytest.raises(InputError, match="3 tokens are too few"):
        prepare(model, [[1, 2, 3]], get_tokenizer=no_tokenizer)


def test_an_endless_source_is_read_only_as_far_as_needed_and_its_repeats_are_not_held_out(model):
    samples = prepare(model, iter(lambda: "the same few words", None), length=64)
    assert (len(rows(samples.batches)), samples.held_out_origin) == (4, calibration.BUILT_IN)
    assert prepare(model, [prose(0)], length=64).held_out_origin == calibration.SAME_SOURCE


def test_the_digest_knows_the_text_and_not_where_it_lay(model, text_file):
    digests = [prepare(model, data).digest() for data in (["", prose(0)], text_file, str(text_file), [prose(1)])]
    assert digests[0] == digests[1] == digests[2] != digests[3]


def test_each_sample_starts_as_the_tokenizer_would_start_it(model, text_file):
    plain = tokens(prepare(model, text_file, samples=6).batches)
    samples = prepare(model, text_file, get_tokenizer=lambda: tiny_tokenizer(adds_bos=True))
    assert rows(samples.batches + samples.held_out) == [[1, *plain[start : start + 7]] for start in range(0, 42, 7)]


@pytest.mark.parametrize("token", [264, -100, 2**70])
def test_another_tokenizers_ids_are_refused(model, token):
    with pytest.raises(InputError, match=f"{token} is outside"):
        prepare(model, [[5, token]])


def test_self_written_text_is_held_out_too_and_needs_no_tokenizer(model):
    samples = prepare(model, None, get_tokenizer=no_tokenizer)
    assert len({tuple(row) for row in rows(samples.batches + samples.held_out)}) == 6
    assert len(rows(samples.batches)) == 4


def test_written_text_can_be_added(model, text_file):
    plain, more = (prepare(model, text_file, written_share=share) for share in (0, 0.5))
    assert rows(more.batches)[2:] == rows(plain.batches) and rows(more.held_out) == rows(plain.held_out)
    assert more.origin == "a text file, and text that the model wrote"
