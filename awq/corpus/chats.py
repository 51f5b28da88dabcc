"""Chats as ShareGPT, Alpaca and the OpenAI and Anthropic APIs spell them, in the one spelling that templates take."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from awq.corpus.values import cell, is_blank, native, parsed, plain

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
IMAGE_PARTS = ("image", "image_url", "input_image")  # the types of a message's parts
_IMAGE_KEYS = ("image", "image_url", "source", "bytes", "url", "path")
_CALLING_ROLES = ("function_call", "tool_call")  # their content is the call

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # each has a role and a content; a call's arguments are an object where they can be
    tools: list[Any] = field(default_factory=list)  # JSON schemas, in OpenAI's form
    images: Sequence[Any] = field(default=(), repr=False)  # in order: paths, URLs, bytes or Pillow's images


def is_message(value: Any) -> bool:
    """Whether a value is a chat message. Its role decides, since an email has a "from" too."""
    items = value.items() if isinstance(value, Mapping) else ()
    return any(plain(key) in ROLE_KEYS and plain(role) in ROLES for key, role in items)


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def has_roles(value: Any) -> bool:
    """Whether a column that is named as a chat's holds one, even with roles of its own such as "customer"."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(plain(key) in ("role", "speaker") for key in first)


def read_chat(turns: Any, system: Any = None, tools: Any = None, images: Any = None) -> Chat | None:
    """The chat in a value, or None if it says nothing. Raises TypeError for what is no chat."""
    messages = [message for turn in turns for message in _messages(turn)]
    if not any(message["content"] or message.get("tool_calls") for message in messages):
        return None
    if not is_blank(system) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    parts = (part for turn in turns for value in turn.values() if isinstance(value, list) for part in value)
    inline = [part for part in parts if isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS]
    shown = [image for image in map(_image, (*inline, *(images if isinstance(images, list) else [images]))) if image]
    return Chat(messages, [_tool(each) for each in _listed(tools)], shown)


def history(value: Any) -> list[Any]:
    """Alpaca's earlier turns, which are pairs of a question and an answer. A patient's history, say, gives none."""
    turns = _listed(value)
    if is_chat(turns):
        return turns
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in map(native, turns)):
        return []
    return [
        {"role": role, "content": text}
        for pair in turns
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def text_of(value: Any) -> str:
    """The text of a message's content, which may be a list of parts such as images and text."""
    value = cell(native(value))
    if isinstance(value, Mapping):
        return text_of(value.get("text") or "")
    if isinstance(value, list):
        return "\n".join(filter(None, map(text_of, value)))
    if not isinstance(value, str):
        raise TypeError
    return value.strip()


def _messages(turn: Any) -> Iterator[Message]:
    """Anthropic's results of tools are parts of a user's turn, and become messages of their own."""
    if not isinstance(turn, Mapping):
        raise TypeError
    fields = {plain(key): native(value) for key, value in turn.items() if value is not None}
    spelling = next((plain(fields.pop(key)) for key in ROLE_KEYS if key in fields), None)
    if spelling is None:
        raise TypeError
    role, content = ROLES.get(spelling, spelling), next((fields.pop(key) for key in CONTENT_KEYS if key in fields), "")
    calls = [*_listed(fields.pop("tool_calls", None)), *_listed(fields.pop("function_call", None))]
    if spelling in _CALLING_ROLES and all(isinstance(call, Mapping) for call in _listed(content)):
        calls, content = calls + _listed(content), ""
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    calls += [part for part in parts if part.get("type") == "tool_use"]
    if thoughts := [text_of(part.get("thinking") or "") for part in parts if part.get("type") == "thinking"]:
        fields["reasoning_content"] = "\n".join(thoughts)
    results = [part for part in parts if part.get("type") == "tool_result"]
    for part in results:
        yield {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": _result(part.get("content"))}
    text = _result(content) if role == "tool" else text_of(content)
    if text or calls or not results:
        yield {**fields, "role": role, "content": text, **({"tool_calls": list(map(_call, calls))} if calls else {})}


def _image(value: Any) -> Any:
    """What a message's part or a table's cell says of an image. None if it only marks the place of one."""
    if not isinstance(value, Mapping):
        return None if is_blank(value) else value
    if value.get("type") == "base64":
        return f"data:;base64,{value.get('data')}"
    return _image(next(filter(None, map(value.get, _IMAGE_KEYS)), None))


def _result(content: Any) -> str:
    """A tool may answer with data."""
    pieces = content if isinstance(content, list) else [content]
    is_data = any(isinstance(piece, Mapping) and not {"type", "text"} & piece.keys() for piece in pieces)
    return json.dumps(content, ensure_ascii=False, default=str) if is_data else text_of(content or "")


def _call(call: Any) -> Message:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise TypeError
    given: Any = next((function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {
        **identity,
        "type": "function",
        "function": {"name": function.get("name"), "arguments": _filled(parsed(given))},
    }


def _tool(tool: Any) -> Any:
    tool = _filled(parsed(tool))
    if not isinstance(tool, Mapping) or "function" in tool or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _listed(value: Any) -> list[Any]:
    value = parsed(native(value))
    return [] if is_blank(value) else list(value) if isinstance(value, list | tuple) else [value]


def _filled(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, with nulls."""
    if isinstance(value, Mapping):
        return {key: _filled(each) for key, each in value.items() if each is not None}
    return [_filled(each) for each in value] if isinstance(value, list) else value
