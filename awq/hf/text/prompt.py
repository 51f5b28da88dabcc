"""A chat as a prompt's tokens, in which only the template can write a control token.

Every character of a message that could start a control token is followed by a mark, so no such token can come of it,
even if the template joins or cuts texts. Where the rendered text would have none without the mark, the mark goes.
Elsewhere the text is tokenized in two parts, which spell the token's name out of ordinary ones.
"""

import re
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from awq.errors import InputError
from awq.hf.text.tokens import encode
from awq.support.messages import summary

MARK = "\ufdd0"  # Unicode keeps it for a program's own use
REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_OWN_TAGS = re.compile("(" + "|".join(re.escape(tag) for pair in REASONING_TAGS for tag in pair) + ")")
_NOTHING = "(?!)"
KEPT_STRETCHES, STRETCH_LENGTHS = 256, range(1024, 65536)  # in characters


class ChatEncoder:
    """Control tokens are the special ones, and other added ones that the template names, such as <tool_call>."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, templates = tokenizer, tokenizer.chat_template
        self.source = "\n".join(templates.values()) if isinstance(templates, dict) else str(templates or "")
        self._controls = {
            token: entry.content
            for token, entry in tokenizer.added_tokens_decoder.items()
            if len(entry.content.strip()) > 1 and (entry.special or entry.content in self.source)
        }
        names = sorted(self._controls.values(), key=len, reverse=True)
        starts = {name[0] for name in names if not (name[0].isalnum() or name[0].isspace())}
        self._control = re.compile("|".join(map(re.escape, names)) or _NOTHING)
        self._start = re.compile("|".join(map(re.escape, starts)) or _NOTHING)
        # A tokenizer cuts its text at these before anything else, so what lies between them is tokenized alone.
        self._cutting = {
            entry.content
            for entry in tokenizer.added_tokens_decoder.values()
            if tokenizer.is_fast and not (entry.lstrip or entry.single_word or entry.normalized)
        }
        self._kept_tokens = lru_cache(KEPT_STRETCHES)(lambda text: array("i", encode(tokenizer, text)))
        self._marked = re.compile(f"(?<={self._start.pattern}){MARK}")

    def reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self.source) is not None

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The prompt, with marks. `variables` are the template's, such as its tools."""
        marked = [self._mark(dict(message), message["role"] == "assistant") for message in messages]
        try:
            options = {**self._mark(variables, False), "add_generation_prompt": True, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(marked, **options))
        except Exception as error:  # a template is a program
            reason = summary(error).replace(MARK, "")
            raise InputError(
                f"The model's chat template fails: {reason}. Change the messages, or repair it."
            ) from error

    def tokens(self, rendered: str) -> list[int]:
        parts = self._marked.split(rendered)
        text, position, cuts = "".join(parts), 0, [0]
        for part in parts[:-1]:
            position += len(part)
            if self._control.match(text, position - 1):
                cuts.append(position)
        first, *others = (text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True))
        tokens = self._in_stretches(first) + [token for other in others for token in self._continuing(other)]
        # A tokenizer's normalizer could make one out of other characters. The unknown token stands for any text.
        unknown = self._tokenizer.unk_token_id
        found = sum(token in self._controls and token != unknown for token in tokens)
        if found > len(self._control.findall(rendered)):
            raise _forgery()
        return tokens

    def _in_stretches(self, text: str) -> list[int]:
        """A chat comes again with each turn, so the tokens of its long stretches are kept."""
        tokens, start = list[int](), 0
        for match in self._control.finditer(text):
            if match[0] in self._cutting and len(stretch := text[start : match.start()]) >= STRETCH_LENGTHS.start:
                tokens += (
                    self._kept_tokens(stretch) if len(stretch) in STRETCH_LENGTHS else encode(self._tokenizer, stretch)
                )
                start = match.start()
        return tokens + encode(self._tokenizer, text[start:])

    def _continuing(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        before, tokens = encode(self._tokenizer, "\n"), encode(self._tokenizer, "\n" + text)
        return tokens[len(before) :] if tokens[: len(before)] == before else encode(self._tokenizer, text)

    def _mark(self, value: Any, is_assistant: bool) -> Any:
        if isinstance(value, dict):
            return {self._mark(key, False): self._mark(item, is_assistant) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mark(item, is_assistant) for item in value]
        if not isinstance(value, str):
            return value
        # Templates look for an earlier answer's reasoning, to drop it.
        parts = _OWN_TAGS.split(value) if is_assistant else [value]
        parts[::2] = [self._start.sub(rf"\g<0>{MARK}", part) for part in parts[::2]]
        if any(map(self._control.search, parts[::2])):  # one that starts with a letter
            raise _forgery()
        return "".join(parts)


def _forgery() -> InputError:
    return InputError("A message has text that this tokenizer would take for a control token. Reword it.")
