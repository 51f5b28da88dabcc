"""Chats as text, spelled as the model will see them."""

import json
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from awq.corpus.chats import Chat, Message
from awq.corpus.documents import SEPARATOR
from awq.support.messages import get_logger, summary

logger = get_logger(__name__)

MESSAGE_END = 16  # characters after a message's last tag, by which it is found in a template's output
# Some chat templates write today's date, and a run must repeat, or resume, on any day.
STOPPED_CLOCK = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"


class ChatWriter:
    """One that the template can't take still counts, as plain text."""

    def __init__(self) -> None:
        self._warned = False

    def write(self, tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str:
        problem = "The tokenizer has no chat template, so chats are"
        for spelling in _spellings(chat) if tokenizer.chat_template else ():
            try:
                return _through_template(tokenizer, spelling)
            except Exception as error:  # a template is a program, and can fail in any way
                problem = f"The chat template refuses some chats ({summary(error)}), so those are"
        if not self._warned:
            self._warned = True
            logger.warning("%s used as plain text.", problem)
        messages = _with_tools_as_text(_with_calls_as_text(chat)).messages
        return "".join(message["content"] + SEPARATOR for message in messages if message["content"])


def _spellings(chat: Chat) -> Iterator[Chat]:
    """Most templates take a call's arguments as an object, some as a string, and some know nothing of tools."""
    calling = [chat]
    if any(map(_calls, chat.messages)):
        calling += [Chat(list(map(_with_string_arguments, chat.messages)), chat.tools), _with_calls_as_text(chat)]
    if any(message["role"] == "tool" for message in chat.messages):
        calling.append(_with_results(calling[-1], role="user"))
    for each in calling:
        yield each
        if chat.tools:
            yield _with_tools_as_text(each)


def _through_template(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str:
    text = _render(tokenizer, chat)
    # Some templates skip roles that they don't know. Others rightly cut old reasoning, or quote a tool's answer.
    for message in chat.messages:
        if message["role"] != "tool" and message["content"].rpartition(">")[2].strip()[-MESSAGE_END:] not in text:
            raise ValueError(f"it leaves out a message of the role {message['role']!r}")
    if chat.tools and _gives(tokenizer, Chat(chat.messages), text):
        raise ValueError("it leaves out the tools")
    if any(map(_calls, chat.messages)) and _gives(
        tokenizer, Chat(list(map(_without_calls, chat.messages)), chat.tools), text
    ):
        raise ValueError("it leaves out the calls of tools")
    if (silent := _with_results(chat, content="")).messages != chat.messages and _gives(tokenizer, silent, text):
        raise ValueError("it leaves out the results of tools")
    return text


def _render(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str:
    tools = chat.tools or None
    template = STOPPED_CLOCK + tokenizer.get_chat_template(tools=tools)  # a model may have its own for tools
    return str(tokenizer.apply_chat_template(chat.messages, tools=tools, chat_template=template, tokenize=False))


def _gives(tokenizer: PreTrainedTokenizerBase, chat: Chat, text: str) -> bool:
    try:
        return _render(tokenizer, chat) == text
    except Exception:  # then it misses what was taken out
        return False


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _calls(message: Message) -> list[Any]:
    return message.get("tool_calls", [])


def _with_string_arguments(message: Message) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
        for call in _calls(message)
    ]
    return {**message, "tool_calls": calls} if calls else message


def _with_results(chat: Chat, **changes: str) -> Chat:
    return Chat([each | changes if each["role"] == "tool" else each for each in chat.messages], chat.tools)


def _with_calls_as_text(chat: Chat) -> Chat:
    messages = []
    for message in chat.messages:
        lines = [message["content"], *(_json(call["function"]) for call in _calls(message))]
        messages.append({**_without_calls(message), "content": "\n".join(filter(None, lines))})
    return Chat(messages, chat.tools)


def _with_tools_as_text(chat: Chat) -> Chat:
    """The messages, with the tools described at the start of the first."""
    first, *rest = chat.messages
    content = SEPARATOR.join(filter(None, [_json(chat.tools) if chat.tools else "", first["content"]]))
    return Chat([{**first, "content": content}, *rest])


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
