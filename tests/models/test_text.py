import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import prose, tiny_tokenizer

from awq.errors import InputError
from awq.models import text

TOKENIZER = tiny_tokenizer(adds_bos=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(prose(0).replace("\n", newline).encode(encoding))
    assert text.read_tokens(tmp_path / "text", TOKENIZER, 10**6) == TOKENIZER(prose(0)).input_ids[1:]


def test_only_as_much_is_read_as_is_needed(tmp_path):
    (tmp_path / "text").write_bytes(prose(0, words=20000).encode() + b"\xff")
    assert text.read_tokens(tmp_path / "text", TOKENIZER, 100) == TOKENIZER(prose(0)).input_ids[1:101]


def test_reading_goes_on_when_tokens_are_long(tmp_path):
    def word_lengths(content, **_):
        return {"input_ids": [len(word) for word in content.split()]}

    (tmp_path / "text").write_text(("x" * 50 + " ") * 2000)
    assert text.read_tokens(tmp_path / "text", word_lengths, 1000) == [50] * 1000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("a.txt", "café au lait".encode("cp1252"), "isn't UTF-8"),
        ("a.txt", b"PK\x03\x04\x00\x00", "isn't UTF-8"),
        ("a.JSONL", b'{"text": "hello"}', "reads plain text"),
        ("missing.txt", None, "Can't read"),
        (".", None, "Can't read"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        text.read_tokens(tmp_path / name, TOKENIZER, 100)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(count=st.integers(1, 5000), length=st.integers(2, 3000), prefix=st.sampled_from([[], [-1]]))
def test_batches_hold_every_token_once(count, length, prefix):
    rows = [row for batch in text.to_batches(range(count), length, prefix) for row in batch.tolist()]
    assert [token for row in rows for token in row[len(prefix) :]] == list(range(count))
    assert all(row[: len(prefix)] == prefix for row in rows)
    assert all(len(row) == length for row in rows[:-1])
