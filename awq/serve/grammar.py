"""Answers that keep to a schema or a grammar. llguidance turns a grammar into masks."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from awq.errors import InputError
from awq.ops.sampling.rows import MASK_BITS
from awq.serve.dialects import Dialect
from awq.serve.protocol import ToolFunction
from awq.support.messages import MAX_SUMMARY, get_logger, summary

logger = get_logger(__name__)

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the text
# One way to space JSON, or a model could write blanks for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_tokenizer(tokenizer: Any, vocabulary: int, stop_tokens: Collection[int]) -> LLTokenizer | None:
    """None for a tokenizer whose tokens llguidance can't read as bytes."""
    try:
        return from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), sorted(stop_tokens) or None)
    except ValueError as error:
        logger.debug("Grammars can't be used with this tokenizer: %s.", summary(error))
        return None


class GrammarState:
    """The engine's `Constraint`. Making one compiles the grammar, without the GIL."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str, vocabulary: int) -> None:
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        self._bytes = -(-vocabulary // MASK_BITS) * MASK_BITS // 8
        self._check()

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask[: self._bytes]

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:MAX_SUMMARY].rstrip(".")
            raise InputError(f"The schema or grammar can't be used: {reason}. Correct or simplify it.")


class GrammarWriter:
    """Writes the grammar of an answer, in llguidance's dialect of Lark. Each method gives a part of a rule."""

    def __init__(self, tokenizer: LLTokenizer, added_tokens: Mapping[str, int]) -> None:
        # A special token is named by its number, and no ordinary text matches it.
        self._special = {text: token for text, token in added_tokens.items() if tokenizer.is_special_token(token)}
        self._rules = ["TEXT: /(?s:.*)/", r"BLANK: /\s{1,2}/", r"PROSE: /[^{\s](?s:.*)/"]

    def grammar(self, reasoning: str, answers: Sequence[str]) -> str:
        return LLMatcher.grammar_from_lark("\n".join([f"start: {reasoning} ({' | '.join(answers)})", *self._rules]))

    def reasoning(self, tags: tuple[str, str], is_open: bool) -> str:
        rest = f"{self._up_to(tags[1])} BLANK?"
        return rest if is_open else f"({self._literal(tags[0])} {rest})?"

    def json(self, schema: Mapping[str, Any], is_strict: bool = True) -> str:
        """Unless it is strict, what llguidance can't check of a schema is left unchecked."""
        return self._rule("%json " + json.dumps({**schema, "x-guidance": {**SPACING, "lenient": not is_strict}}))

    def prose(self, dialect: Dialect) -> str:
        """Text that isn't a call."""
        return "TEXT" if dialect.opener else "PROSE"

    def calls(self, dialect: Dialect, tools: Sequence[ToolFunction], several: bool, after_prose: bool) -> str:
        call = self._rule(" | ".join([self._call(dialect, tool) for tool in tools]))
        opener, closer, before, between, after = map(
            self._literal, (dialect.opener, dialect.closer, dialect.before, dialect.between, dialect.after)
        )
        between = between or f"{after} {closer} BLANK {opener} {before}"
        first = self._up_to(dialect.opener) if after_prose and dialect.opener else opener
        return f"{first} {before} {call} {f'({between} {call})*' if several else ''} {after} {closer}"

    def _call(self, dialect: Dialect, tool: ToolFunction) -> str:
        start = self._literal(f'{{"name": "{tool.name}", "{dialect.arguments}": ')
        return f"{start} {self.json({'type': 'object', **tool.parameters}, tool.strict)} {self._literal('}')}"

    def _literal(self, text: str) -> str:
        return f"<[{self._special[text]}]>" if text in self._special else text and json.dumps(text)

    def _up_to(self, marker: str) -> str:
        return self._rule(f"TEXT {self._literal(marker)}", "" if marker in self._special else "[lazy]")

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"part_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name
