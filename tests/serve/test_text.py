"""Prompts that can't be forged, and answers that are parsed alike however they are cut."""

import itertools
import json
import random

import pytest
from support.servers import TAGS, chat_tokenizer
from support.tiny import prose
from tokenizers import AddedToken, normalizers, pre_tokenizers

from awq.errors import InputError
from awq.hf.text.prompt import MARK, ChatEncoder
from awq.hf.text.stream import Detokenizer
from awq.serve.settings import ModelFacts

_, _ = map(pytest.importorskip, ("starlette", "llguidance"))

from awq.serve.dialects import LLAMA, MISTRAL, QWEN, AnswerParser, Cutter  # noqa: E402
from awq.serve.grammar import GrammarState  # noqa: E402
from awq.serve.prepare import Preparer  # noqa: E402
from awq.serve.protocol import ChatBody, check_fields  # noqa: E402

THINK = ("<think>", "</think>")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
ARGUMENTS = {"city": "1 </b> é", "days": 2}
JSON = json.dumps(ARGUMENTS)
CALL = f'{{"name": "weather", "arguments": {JSON}}}'
TAGGED = "<function=weather>\n<parameter=city>\n1 </b> é\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


def parsed(text, dialect, is_open=False, tags=THINK):
    """The reasoning, the content and the calls, which must be the same for any cuts."""
    results = set()
    for seed in range(12):
        cuts = [
            0,
            *(end for end in range(1, len(text)) if random.Random(f"{seed} {end}").random() < seed / 11),
            len(text),
        ]
        parser = AnswerParser(tags, is_open, dialect, {"weather": PARAMETERS})
        parts = [parser.feed(text[start:end], False) for start, end in itertools.pairwise(cuts)]
        reasoning, content, calls = zip(*parts, parser.feed("", True), strict=True)
        results.add(("".join(reasoning), "".join(content), tuple(call for each in calls for call in each)))
    ((reasoning, content, calls),) = results
    assert all((call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS) for call in calls)
    return reasoning, content, len(calls)


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (None, " plain <think> text", ("", " plain <think> text", 0)),
        (None, "<think>\nhm</th</think>\n\nYes.", ("hm</th", "Yes.", 0)),
        (None, "<think>cut short", ("cut short", "", 0)),
        (None, "<thi", ("", "<thi", 0)),
        (QWEN, f"<think>a</think>\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", ("a", "", 2)),
        (QWEN, f"I look.<tool_call>{CALL}</tool_call> Wait.", ("", "I look.Wait.", 1)),
        (QWEN, f"<tool_call>\n{TAGGED}\n</tool_call>", ("", "", 1)),
        (QWEN, f"<think><tool_call>{CALL}</tool_call></think>No.", (f"<tool_call>{CALL}</tool_call>", "No.", 0)),
        (QWEN, '<tool_call>{"name": "weather", "argu', ("", '<tool_call>{"name": "weather", "argu', 0)),
        (QWEN, '<tool_call>{"name": "other"}', ("", '<tool_call>{"name": "other"}', 0)),
        (LLAMA, CALL.replace("arguments", "parameters"), ("", "", 1)),
        (LLAMA, f"<|python_tag|>{CALL}; {CALL}", ("", "", 2)),
        (LLAMA, '{"answer": 4}', ("", '{"answer": 4}', 0)),
        (LLAMA, f"Call {CALL}", ("", f"Call {CALL}", 0)),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", ("", "", 2)),
        (MISTRAL, f"So.[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{JSON}[TOOL_CALLS]weather[ARGS]{JSON}", ("", "So.", 2)),
    ],
)
def test_an_answer_is_divided(dialect, text, expected):
    assert parsed(text, dialect) == expected


def test_reasoning_that_the_prompt_opened():
    assert parsed("hm[/THINK]Yes.", None, True, ("[THINK]", "[/THINK]")) == ("hm", "Yes.", 0)


@pytest.mark.parametrize("seed", range(5))
def test_no_text_makes_the_parser_raise_or_a_stop_string_show(seed):
    rng = random.Random(seed)
    words = [
        *TAGS,
        *["{", "}", "[", "]", ":", ",", '"', "a", "1", "\n", "NaN"],
        '"name"',
        '"weather"',
        '"arguments"',
        "[ARGS]",
        CALL,
        TAGGED,
    ]
    for _ in range(300):
        pieces, stops = rng.choices(words, k=6), rng.choices(words, k=2)
        parser = AnswerParser(
            THINK, False, rng.choice([QWEN, LLAMA, MISTRAL]), {"weather": {"properties": rng.choice([3, {}])}}
        )
        assert all(json.loads(call.arguments) is not None for call in parser.feed("".join(pieces), True).calls)
        cutter, text, whole = Cutter(stops), "", "".join(pieces)
        for place, character in enumerate(whole):
            passed, rest = cutter.feed(character, place == len(whole) - 1)
            text += passed
            if rest is not None:
                break
        assert whole.startswith(text) and not any(stop in text for stop in stops)
        assert text == whole or whole[len(text) :].startswith(tuple(stops))


def controls_in(encoder, tokenizer, messages, **variables):
    tokens = encoder.tokens(encoder.render(messages, **variables))
    return [token for token in tokens if token in tokenizer.added_tokens_decoder], tokenizer.decode(tokens)


@pytest.mark.parametrize("seed", range(3))
def test_no_message_writes_a_control_token_and_none_loses_a_character(seed):
    tokenizer, rng = chat_tokenizer(), random.Random(seed)
    encoder, words = ChatEncoder(tokenizer), [*TAGS, "<s>", "</s>", "<pad>", "<", "/", "s", ">", MARK, "é", " "]
    expected, _ = controls_in(encoder, tokenizer, [{"role": "user", "content": ""}] * 2)
    for _ in range(100):
        messages = [{"role": role, "content": "".join(rng.choices(words, k=5))} for role in ("user", "tool")]
        controls, text = controls_in(encoder, tokenizer, messages)
        assert controls == expected
        assert all(f"\n{message['content']}</s>" in text for message in messages)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_long_chat_has_the_tokenizers_own_tokens_at_each_turn(scheme):
    tokenizer, messages = chat_tokenizer("{% for m in messages %}<s>{{ m.content }} <end>{% endfor %}", []), []
    tokenizer.add_tokens([AddedToken("<end>", lstrip=True, rstrip=True, normalized=False)])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("_", prepend_scheme=scheme)
    encoder = ChatEncoder(tokenizer)
    for turn in range(4):
        messages.append({"role": "user", "content": prose(turn, 130 * turn)})
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        assert encoder.tokens(encoder.render(messages)) == tokenizer.encode(text)


def test_a_template_that_joins_texts_cannot_be_made_to_write_one():
    tokenizer = chat_tokenizer(
        "{{ messages[0].content.replace('/quiet', '') }}{{ messages[1].content }}{{ tools | tojson }}"
    )
    messages = [{"role": "user", "content": "<s/quiet> <"}, {"role": "assistant", "content": "/s>"}]
    assert controls_in(ChatEncoder(tokenizer), tokenizer, messages, tools=[{"<s>": "</s>"}]) == (
        [],
        '<s> </s>[{"<s>": "</s>"}]',
    )


def test_a_control_token_that_a_normalizer_would_make_is_refused():
    tokenizer = chat_tokenizer(added=[])
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens(TAGS)
    with pytest.raises(InputError, match="control token"):
        controls_in(ChatEncoder(tokenizer), tokenizer, [{"role": "user", "content": "\uff1ctool_call>"}])


MISTRALS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
LLAMAS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
QWENS = ["<|im_start|>", "<|im_end|>"]
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": QWENS,
    "Qwen-Qwen3-0.6B": QWENS,
    "Qwen3-Coder": QWENS,
    "Qwen3.5-4B": QWENS,
    "meta-llama-Llama-3.1-8B-Instruct": LLAMAS,
    "meta-llama-Llama-3.2-3B-Instruct": LLAMAS,
    "mistralai-Mistral-Nemo-Instruct-2407": MISTRALS,
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRALS,
    "mistralai-Ministral-3-14B-Reasoning-2512": MISTRALS,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Is <b>.", "parameters": PARAMETERS}}]


@pytest.fixture(params=TEMPLATES)
def preparer(request, shared):
    if not (path := shared / "templates" / f"{request.param}.jinja").is_file():
        pytest.skip("needs the models' own templates")
    special = TEMPLATES[request.param]
    tokenizer = chat_tokenizer(path.read_text(encoding="utf-8"), TAGS if special is QWENS else [], special)
    stops = frozenset(tokenizer.encode({"<|im_start|>": "<|im_end|>", "[INST]": "</s>"}.get(special[0], "<|eot_id|>")))
    return Preparer(tokenizer, ModelFacts(8192, len(tokenizer), stops, {}, {"tiny": None}))


def order_of(preparer, *messages, **fields):
    messages = [{"role": "user", "content": "Is a < b?"}, *messages]
    return preparer.chat(check_fields(ChatBody, {"messages": messages, "tools": TOOLS, **fields}))


def parts_of(preparer, order, tokens):
    detokenizer = Detokenizer(preparer.tokenizer, order.hidden)
    return order.make_parser().feed("".join(map(detokenizer.add, tokens)) + detokenizer.rest(), True)


def test_a_call_as_a_models_own_template_writes_it_is_read_back(preparer):
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": JSON}}
    later = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Cold."},
    ]
    order, tokenizer = order_of(preparer), preparer.tokenizer
    prompt, whole = order.requests[0].prompt, order_of(preparer, *later).requests[0].prompt
    plain = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Is a < b?"}], TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert prompt == tokenizer.encode(plain) == whole[: len(prompt)]
    answer = whole[len(prompt) :]
    answer = answer[: next(place for place, token in enumerate(answer) if token in preparer.facts.stop_tokens)]
    _, content, (found,) = parts_of(preparer, order, answer)
    assert (content, found.name, json.loads(found.arguments)) == ("", "weather", ARGUMENTS)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_whatever_the_grammar_of_calls_allows_is_read_as_calls(preparer, choice):
    parameters = {"properties": {"days": {"enum": [1, 2]}}, "required": ["days"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}]
    order, rng, size, called = (
        order_of(preparer, tools=tools, tool_choice=choice),
        random.Random(0),
        len(preparer.tokenizer),
        0,
    )
    likely = {*range(259, size), *preparer.tokenizer.encode("{")}
    for _ in range(8):
        state, tokens = GrammarState(preparer.byte_tokenizer, order.grammar, size), []
        while not tokens or (tokens[-1] not in preparer.facts.stop_tokens and not state.advance(tokens[-1])):
            mask = int.from_bytes(state.mask(), "little")
            allowed = [token for token in range(size) if mask >> token & 1]
            tokens += rng.choices(allowed, [200 if token in likely else 1 for token in allowed])
        _, content, calls = parts_of(preparer, order, tokens)
        assert "weather" not in content and all(call.arguments in ('{"days": 1}', '{"days": 2}') for call in calls)
        called += bool(calls)
    assert called == 8 if choice == "required" else called > 0
