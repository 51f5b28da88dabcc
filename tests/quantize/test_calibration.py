import gzip
import json
import random
import unicodedata
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import as_csv, as_jsonl, saved
from support.tiny import prose, tiny_model, tiny_tokenizer, token_ids

from awq import corpus
from awq.corpus import Corpus
from awq.corpus.passages import Passage, thinned
from awq.errors import CheckpointError, InputError
from awq.quantize import calibration

TOKENIZER = tiny_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def no_tokenizer():
    raise CheckpointError("no tokenizer")


def prepare(model, data, samples=4, length=8, get_tokenizer=lambda: TOKENIZER, **options):
    source = None if data is None else Corpus(data)
    return calibration.prepare(model, get_tokenizer, source, samples, length, tiny_model, **options)


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def tokens(batches):
    return [token for row in rows(batches) for token in row]


def test_a_long_sample_is_cut_and_other_parts_of_it_are_held_out(model):
    samples = prepare(model, [list(range(150))], get_tokenizer=no_tokenizer)
    found = rows(samples.batches) + rows(samples.held_out)
    assert all(row in torch.arange(144).view(18, 8).tolist() for row in found) and len({row[0] for row in found}) == 6
    assert (len(rows(samples.batches)), samples.held_out_origin) == (4, calibration.SAME_SOURCE)


@pytest.mark.parametrize("words", [None, 20, 300, 3000, 200_000])
def test_the_held_out_text_is_the_same_for_any_number_of_samples(model, words):
    drawn = [prepare(model, words and [prose(0, words)], samples, length=32) for samples in (1, 7, 64, 300)]
    assert all(rows(each.held_out) == rows(drawn[0].held_out) for each in drawn)
    assert not any(row in rows(each.batches) for each in drawn for row in rows(each.held_out))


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


@pytest.mark.parametrize("limit", ["MAX_STREAM_CHARACTERS", "MAX_STREAM_ITEMS", "MAX_STREAM_SECONDS"])
def test_an_endless_source_is_cut_with_a_warning_and_its_repeats_are_not_held_out(model, monkeypatch, caplog, limit):
    monkeypatch.setattr(corpus, limit, 0 if limit.endswith("SECONDS") else 10**4)
    samples = prepare(model, iter(lambda: "the same few words", None), length=64)
    assert (len(rows(samples.batches)), samples.held_out_origin) == (4, calibration.BUILT_IN)
    assert samples.origin == "the start of data given in Python" and "samples are from its start" in caplog.text
    assert calibration.are_alike(
        samples, prepare(model, iter(lambda: "the same few words", None), samples=5, length=64)
    )
    assert not calibration.are_alike(samples, prepare(model, iter(lambda: "some other words", None), length=64))


def test_the_samples_depend_on_the_text_and_not_on_how_it_was_saved(model, tmp_path):
    texts = [prose(seed, words=5 + seed % 7 * 200).strip() for seed in range(200)]
    table = [{"id": number, "text": unicodedata.normalize("NFD", text)} for number, text in enumerate(texts)]
    files = {"a.jsonl": as_jsonl(table), "a.json": json.dumps(table), "a.csv": as_csv(table).replace("\n", "\r\n")}
    expected = prepare(model, ["", *texts], length=64)
    assert expected.held_out_origin == calibration.SAME_SOURCE
    for name, content in files.items():
        assert calibration.are_alike(expected, prepare(model, saved(tmp_path / name, content), length=64))
    assert not calibration.are_alike(expected, prepare(model, texts[:100], length=64))


SUBJECTS = ("abcdefg ", "hijklmn ", "opqrstu ", "0123456 ")


@pytest.fixture(scope="module")
def by_subject():
    """A megabyte, a quarter on each subject."""
    generator = random.Random(0)
    return [{"text": "".join(generator.choices(letters, k=500))} for letters in SUBJECTS for _ in range(500)]


def as_parquet(folder, table, **options):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(table), folder / "a.parquet", **options)
    return folder / "a.parquet"


def as_folder(folder, table, size, name):
    for start in range(0, len(table), size):
        content = (json.dumps if name == "json" else as_jsonl)(table[start : start + size]).encode()
        saved(folder / f"{start:05}.{name}", gzip.compress(content) if name.endswith("gz") else content)
    return folder


def as_data_set(table):
    return pytest.importorskip("datasets").Dataset.from_list(table)


SOURCES = {
    "text": lambda folder, table: saved(folder / "a.txt", "é\n".join(row["text"] for row in table)),
    "jsonl": lambda folder, table: saved(folder / "a.jsonl", as_jsonl(table)),
    "array": lambda folder, table: saved(folder / "a.json", json.dumps(table)),
    "csv": lambda folder, table: saved(folder / "a.csv", as_csv(table)),
    "gzip": lambda folder, table: saved(folder / "a.jsonl.gz", gzip.compress(as_jsonl(table).encode())),
    "parquet": as_parquet,
    "row groups": partial(as_parquet, row_group_size=20),
    "few files": partial(as_folder, size=500, name="json"),
    "many files": partial(as_folder, size=20, name="jsonl.gz"),
    "list": lambda _, table: table,
    "generator": lambda _, table: iter(table),
    "one string": lambda _, table: [" ".join(row["text"] for row in table)],
    "data set": lambda _, table: as_data_set(table),
    "shards": lambda _, table: as_data_set(table).to_iterable_dataset(num_shards=50),
}


@pytest.mark.parametrize("is_huge", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_a_sorted_source_gives_samples_and_held_out_text_of_every_subject(
    model, by_subject, tmp_path, monkeypatch, source, is_huge
):
    if is_huge:  # then only the least that the samples need is read, which is a quarter of it
        for limit in ("files.MAX_SAMPLED", "hub.MAX_STREAMED", "arrow_rows.MAX_DECODED", "MAX_INDEXED"):
            monkeypatch.setattr(f"awq.corpus.{limit}", 1)
        monkeypatch.setattr("awq.corpus.SHORT_ITEM", 500)
        monkeypatch.setattr("awq.corpus.spans.WINDOWS", 128)
    samples = prepare(model, SOURCES[source](tmp_path, by_subject), samples=56, length=32)
    assert not samples.is_cut
    for part, margin in ((samples.batches, 0.07), (samples.held_out, 0.2)):
        found = TOKENIZER.decode(tokens(part)).replace(" ", "")
        shares = [sum(map(found.count, letters)) / len(found) for letters in SUBJECTS]
        assert shares == pytest.approx([0.25] * 4, abs=margin)


def test_a_huge_file_is_only_sampled_or_else_cut(model, by_subject, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("awq.corpus.files.MAX_SAMPLED", 1)
    monkeypatch.setattr("awq.corpus.files.MAX_IN_ORDER", 1)
    read, decode = [], corpus.files.json_line
    monkeypatch.setattr(corpus.files, "json_line", lambda *args: read.append(1) or decode(*args))
    assert not prepare(model, SOURCES["jsonl"](tmp_path, by_subject)).is_cut and 300 < len(read) < 700
    assert prepare(model, SOURCES["csv"](tmp_path, by_subject)).is_cut and "shuffle it" in caplog.text


@given(total=st.integers(0, 3000), count=st.integers(1, 40))
@settings(derandomize=True, deadline=None, database=None, max_examples=50)
def test_thinning_keeps_all_passages_or_one_of_each_stretch(total, count):
    kept = [each.number for each in thinned((Passage(number, []) for number in range(total)), count)]
    stride = next(2**power for power in range(20) if total <= 2 * count * 2**power)
    assert [number // stride for number in kept] == list(range(-(-total // stride)))


def test_more_tokens_than_the_limit_are_refused_only_if_the_source_has_them(model, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_TOKENS", 100)
    samples = prepare(model, [list(range(100))], samples=10**9)
    assert sorted(tokens(samples.batches + samples.held_out)) == list(range(100))
    with pytest.raises(InputError, match="at most 100 tokens"):
        prepare(model, [list(range(101))], samples=10**9)


def test_each_sample_starts_as_the_tokenizer_would_start_it(model, text_file):
    plain = TOKENIZER(prose(0)).input_ids
    samples = prepare(model, text_file, get_tokenizer=lambda: tiny_tokenizer(adds_bos=True))
    possible = [[1, *plain[start : start + 7]] for start in range(0, len(plain), 7)]
    assert {row in possible for row in rows(samples.batches + samples.held_out)} == {True}


@pytest.mark.parametrize("token", [264, -100, 2**70])
def test_another_tokenizers_ids_are_refused(model, token):
    with pytest.raises(InputError, match=f"{token} is outside"):
        prepare(model, [[5, token]])


def test_self_written_text_is_held_out_too_and_needs_no_tokenizer(model):
    samples = prepare(model, None, get_tokenizer=no_tokenizer)
    assert len({tuple(row) for row in rows(samples.batches + samples.held_out)}) == 4 + calibration.MAX_HELD_OUT
    assert len(rows(samples.batches)) == 4


def test_written_text_can_be_added(model, text_file):
    plain, more = (prepare(model, text_file, writes=writes) for writes in (False, True))
    assert len(rows(more.batches)) == 4 * calibration.MAX_MULTIPLE
    assert rows(more.batches)[-4:] == rows(plain.batches) and rows(more.held_out) == rows(plain.held_out)
    assert more.origin == "a text file, and text that the model wrote"
