"""How Qwen's, Llama's and Mistral's models write their reasoning and their calls of tools, and reading those back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic_core

from awq.hf.text.prompt import REASONING_TAGS

Schemas = Mapping[str, Mapping[str, Any]]  # of the tools' parameters, by the tools' names


@dataclass(frozen=True)
class Dialect:
    """Calls are `opener`, `before`, JSON objects joined by `between`, `after` and `closer`."""

    opener: str = ""  # without one, an answer is calls from its first brace on, or has none
    closer: str = ""
    before: str = ""
    between: str = "; "
    after: str = ""
    arguments: str = "arguments"  # the key
    markers: tuple[str, ...] = ()  # other special tokens among the calls


QWEN = Dialect("<tool_call>", "</tool_call>", "\n", "", "\n")  # each call has its own opener and closer
LLAMA = Dialect(arguments="parameters", markers=("<|python_tag|>",))
MISTRAL = Dialect("[TOOL_CALLS]", "", "[", ", ", "]", markers=("[ARGS]", "[CALL_ID]"))
BARE = Dialect()  # what a grammar can hold any other model to


def dialect_of(template: str) -> Dialect | None:
    if QWEN.opener in template and "<arg_key>" not in template:  # GLM has the same tags around another syntax
        return QWEN
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA if "ipython" in template and '"parameters"' in template else None


def reasoning_tags_of(template: str) -> tuple[str, str] | None:
    return next((tags for tags in REASONING_TAGS if any(tag in template for tag in tags)), None)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class Cutter:
    """Passes text on up to the first of some markers, and holds back an end that could be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers, self._held = markers, ""

    def feed(self, text: str, is_last: bool) -> tuple[str, str | None]:
        """The text that is certain; and if a marker follows it, the rest from the marker on."""
        text, self._held = self._held + text, ""
        if found := [place for marker in self._markers if (place := text.find(marker)) >= 0]:
            return text[: min(found)], text[min(found) :]
        for start in () if is_last else range(max(len(text) - max(map(len, self._markers), default=0), 0), len(text)):
            if any(marker.startswith(text[start:]) for marker in self._markers):
                text, self._held = text[:start], text[start:]
                break
        return text, None


class Parts(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()


class AnswerParser:
    """Divides an answer as it streams. Calls are read at its end, and what isn't a sound call stays content."""

    def __init__(
        self, tags: tuple[str, str] | None, is_reasoning: bool, dialect: Dialect | None, tools: Schemas
    ) -> None:
        self._opening_tag, self._closing_tag = tags or ("", "")
        self._dialect, self._tools = dialect, tools
        self._reasoning = Cutter([self._closing_tag]) if is_reasoning else None
        self._content = Cutter([dialect.opener] if dialect and dialect.opener else [])
        self._start: str | None = ""  # of the reasoning or the content, until it shows what it is
        self._has_reasoned = is_reasoning
        self._calls: str | None = None

    def feed(self, text: str, is_last: bool) -> Parts:
        if self._calls is not None:
            self._calls += text
            return Parts("", *self._read_calls(self._calls)) if is_last else Parts()
        if self._start is not None:
            return self._begin(self._start + text, is_last)
        if self._reasoning is not None:
            reasoning, rest = self._reasoning.feed(text, is_last)
            if rest is None:
                return Parts(reasoning)
            self._reasoning, self._start = None, ""
            return self.feed(rest.removeprefix(self._closing_tag), is_last)._replace(reasoning=reasoning)
        content, self._calls = self._content.feed(text, is_last)
        last = Parts() if self._calls is None else self.feed("", is_last)
        return last._replace(content=content + last.content)

    def _begin(self, text: str, is_last: bool) -> Parts:
        dialect, stripped = self._dialect, text.lstrip()
        tags = [self._opening_tag] if self._opening_tag and not self._has_reasoned else []
        openers = (
            [] if not dialect or self._reasoning else [dialect.opener] if dialect.opener else ["{", *dialect.markers]
        )
        if not is_last and (not stripped or any(each.startswith(stripped) for each in (*tags, *openers))):
            self._start = text
            return Parts()
        self._start = None
        if stripped.startswith(tuple(tags)):
            self._reasoning, self._has_reasoned, self._start = Cutter([self._closing_tag]), True, ""
            return self.feed(stripped.removeprefix(self._opening_tag), is_last)
        if stripped.startswith(tuple(openers)):
            self._calls = ""
        return self.feed(stripped if self._has_reasoned or self._calls is not None else text, is_last)

    def _read_calls(self, text: str) -> tuple[str, list[ToolCall]]:
        """The content that follows the calls, and those."""
        assert self._dialect is not None
        try:
            calls, rest = _calls_in(text, self._dialect, self._tools)
            if calls and all(name in self._tools and isinstance(arguments, dict) for name, arguments in calls):
                return rest, [
                    ToolCall(name, json.dumps(each, ensure_ascii=False, allow_nan=False)) for name, each in calls
                ]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        return text, []


_BETWEEN_CALLS = re.compile(r"(\s|[;,\]]|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|\[(?=\s*\{))*")
_NAMED = re.compile(r"([\w.:-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")  # Mistral's, from 2025 on
_TAGGED = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)  # Qwen3-Coder's and later
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def _calls_in(text: str, dialect: Dialect, tools: Schemas) -> tuple[list[tuple[str, Any]], str]:
    calls, decode = list[tuple[str, Any]](), json.JSONDecoder().raw_decode
    while rest := _BETWEEN_CALLS.sub("", text, count=1):
        if tagged := _TAGGED.match(rest):
            calls.append((tagged[1], dict(_tagged_arguments(tagged[2], tools[tagged[1]]))))
            end = tagged.end()
        elif named := _NAMED.match(rest):
            arguments, end = decode(rest, named.end())
            calls.append((named[1], arguments))
        elif rest.startswith("{"):
            call, end = decode(rest)
            calls.append((call["name"], call.get(dialect.arguments, call.get("arguments", {}))))
        else:
            break
        text = rest[end:]
    return calls, rest


def _tagged_arguments(text: str, schema: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A string is written as it is, and any other value as JSON, so only the schema tells them apart."""
    for name, value in _PARAMETER.findall(text):
        own = schema.get("properties", {}).get(name, {})
        is_string = any("string" in each.get("type", "") for each in (own, *own.get("anyOf", ())))
        try:
            yield (
                name,
                value if is_string else pydantic_core.from_json({"True": "true", "False": "false"}.get(value, value)),
            )
        except ValueError:
            yield name, value
