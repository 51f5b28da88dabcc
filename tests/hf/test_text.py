import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import saved
from support.tiny import prose, tiny_tokenizer
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from awq.corpus import Corpus
from awq.errors import InputError
from awq.hf.text.tokens import CHUNK, CONTEXT, Encoder, cut, encode, to_batches

TOKENIZER = tiny_tokenizer(adds_bos=True)
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def tokens(data, count=10**6, tokenizer=TOKENIZER):
    return Encoder(lambda: tokenizer).first_tokens(Corpus(data), count)


def test_a_file_gives_the_tokens_that_it_would_give_whole(shared):
    path = shared / "text" / "wikitext2-valid.txt"
    content = path.read_text(encoding="utf-8")[:400_000]
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([content[:50_000]], vocab_size=2000, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)
    assert tokens(path, 32 * 512, tokenizer) == encode(tokenizer, content)[: 32 * 512]


def test_only_as_much_is_read_as_is_needed(tmp_path):
    path = saved(tmp_path / "text", prose(0, words=40000).encode() + b"\xff")
    assert tokens(path, 100) == TOKENIZER(prose(0)).input_ids[1:101]
    with pytest.raises(InputError, match="isn't UTF-8"):
        tokens(path)


def test_reading_goes_on_when_tokens_are_long(tmp_path):
    def word_lengths(content, **_):
        return {"input_ids": [len(word) for word in content.split()]}

    assert tokens(saved(tmp_path / "text", ("x" * 50 + " ") * 2000), 1000, word_lengths) == [50] * 1000


def test_texts_are_packed_without_the_traces_of_how_they_were_saved():
    data = [unicodedata.normalize("NFD", " café\r\nau lait\0 "), "", "half an emoji \ud83d"]
    assert TOKENIZER.decode(tokens(data)) == "café\nau lait\n\nhalf an emoji ?\n\n"


def test_chats_go_through_the_template_and_not_the_clock():
    tokenizer = tiny_tokenizer(adds_bos=True)
    tokenizer.chat_template = (
        "{{ bos_token }}{{ strftime_now('%d %b %Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    assert tokenizer.decode(tokens([CHAT], tokenizer=tokenizer)) == "<s>01 Jan 2025[user]Why?[assistant]Because."


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no users') }}", "(no users)"),
        ("{{ messages[0].content }}", "leaves out a message of the role 'assistant'"),
    ],
)
def test_a_chat_that_no_template_takes_is_plain_text(caplog, template, warning):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    assert tokenizer.decode(tokens([CHAT, CHAT], tokenizer=tokenizer)) == "Why?\n\nBecause.\n\n" * 2
    assert caplog.text.count(warning) == 1


def test_a_start_token_is_not_doubled():
    assert cut([1, 5, 6, 7, 8, 1, 9], 3, start=1) == [[1, 5, 6], [1, 7, 8], [1, 9]]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(count=st.integers(1, 5000), length=st.integers(2, 3000), prefix=st.sampled_from([[], [-1]]))
def test_batches_hold_every_token_once(count, length, prefix):
    rows = [row for batch in to_batches(cut(range(count), length, *prefix)) for row in batch.tolist()]
    assert [token for row in rows for token in row[len(prefix) :]] == list(range(count))
    assert all(row[: len(prefix)] == prefix for row in rows)
    assert all(len(row) == length for row in rows[:-1])


CALLING = {
    "tools": [{"name": "tide"}],
    "messages": [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": '{"pier": 3}'}]}],
}
EACH_CALL = (
    "{%% for m in messages %%}{{ m.content }}"
    "{%% for c in m.tool_calls %%}<{{ c.function.name }}%s>{%% endfor %%}{%% endfor %%}"
)
TOOLS_AS_TEXT = '[{"type": "function", "function": {"name": "tide"}}]\n\n'


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            {
                "default": "no",
                "tool_use": "{{ tools[0].function.name }}:" + EACH_CALL % "{{ c.function.arguments.pier }}",
            },
            "tide:Why?<tide3>",
        ),
        (EACH_CALL % "{{ ' ' + c.function.arguments }}", TOOLS_AS_TEXT + 'Why?<tide {"pier": 3}>'),
        (
            "{% for m in messages %}[{{ m.content }}]{% endfor %}",
            f'[{TOOLS_AS_TEXT}Why?][{{"name": "tide", "arguments": {{"pier": 3}}}}]',
        ),
    ],
    ids=["objects", "strings", "no tools"],
)
def test_tools_and_calls_reach_any_template(template, expected, caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    assert tokenizer.decode(tokens([CALLING], tokenizer=tokenizer)) == expected and not caplog.text


def test_a_long_text_is_tokenized_in_bounded_chunks_as_it_would_be_whole():
    core, content, sizes = SentencePieceBPETokenizer(), prose(0, words=40_000).strip(), []
    core.train_from_iterator([content[:5000]], vocab_size=60, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)

    def watched(chunk, **options):
        sizes.append(len(chunk))
        return tokenizer(chunk, **options)

    assert tokens([content], tokenizer=watched) == encode(tokenizer, content + "\n\n")
    assert TOKENIZER.decode(tokens(["雨" * 50_000])) == "雨" * 50_000 + "\n\n"
    assert max(sizes) <= 2 * CHUNK + CONTEXT < len(content) / 4


def test_a_tools_result_reaches_a_template_that_skips_its_role():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    chat = [CHAT[1], {"role": "tool", "content": {"height": 2}}]
    assert tokenizer.decode(tokens([chat], tokenizer=tokenizer)) == '[assistant]Because.[user]{"height": 2}'
