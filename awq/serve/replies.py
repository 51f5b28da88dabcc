"""Answers as OpenAI's objects, whole or in chunks."""

import secrets
import string
import time
from collections.abc import Sequence
from typing import Any

from awq.serve.choice import Choice, Delta, Scored
from awq.serve.prepare import Order, Preparer
from awq.serve.protocol import ChatBody

LEAST_LOGPROB = -9999.0  # JSON has no infinity
CALL_ID_LENGTH = 9  # letters and digits, as Mistral's templates demand when a call comes back


class Reply:
    def __init__(self, order: Order, preparer: Preparer) -> None:
        self._order, self._preparer, self._is_chat = order, preparer, isinstance(order.body, ChatBody)
        self._begun: set[int] = set()
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "text_completion" if not self._is_chat else "chat.completion" + ".chunk" * order.body.stream,
            "created": int(time.time()),
            "model": order.model,
        }

    def of(self, choices: Sequence[Choice]) -> dict[str, Any]:
        """What the choices have gained, which is taken from them."""
        reply = {**self._head, "choices": [self._choice(choice) for choice in choices]}
        return {**reply, "usage": None} if self._order.body.stream_options.include_usage else reply

    def usage(self, choices: Sequence[Choice]) -> dict[str, Any]:
        firsts = choices[:: self._order.body.n]
        prompts, answers = sum(len(each.request.prompt) for each in firsts), sum(each.tokens for each in choices)
        counts = {"prompt_tokens": prompts, "completion_tokens": answers, "total_tokens": prompts + answers}
        return {"usage": {**counts, "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in firsts)}}}

    def _choice(self, choice: Choice) -> dict[str, Any]:
        delta, choice.delta = choice.delta, Delta()
        fields: dict[str, Any] = {"index": choice.index, "logprobs": None, "finish_reason": delta.finish}
        if choice.request.logprobs is not None:
            fields["logprobs"] = (self._chat_logprobs if self._is_chat else self._completion_logprobs)(delta.scored)
        if not self._is_chat:
            return {**fields, "text": delta.content}
        is_stream = self._order.body.stream
        message: dict[str, Any] = (
            {} if choice.index in self._begun else {"role": "assistant", "content": None if delta.calls else ""}
        )
        self._begun.add(choice.index)
        calls = [
            {"id": _call_id(), "type": "function", "function": call._asdict()} | ({"index": index} if is_stream else {})
            for index, call in enumerate(delta.calls)
        ]
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        message |= {name: part for name, part in parts.items() if part}
        return {**fields, "delta" if is_stream else "message": message}

    def _chat_logprobs(self, scored: Sequence[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelled = self._bytes(token)
            return {"token": _text(spelled), "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(spelled)}

        content = [
            {**entry(token, logprobs.own), "top_logprobs": [entry(*each) for each in logprobs.likeliest]}
            for token, _, logprobs in scored
            if logprobs
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, scored: Sequence[Scored]) -> dict[str, Any]:
        def likeliest(token: int, own: float, others: list[tuple[int, float]]) -> dict[str, float]:
            found: dict[str, float] = {}
            for each, logprob in [*others, (token, own)]:
                found.setdefault(_text(self._bytes(each)), max(LEAST_LOGPROB, logprob))
            return found

        return {
            "tokens": [_text(self._bytes(each.token)) for each in scored],
            "token_logprobs": [each.logprobs and max(LEAST_LOGPROB, each.logprobs.own) for each in scored],
            "top_logprobs": [each.logprobs and likeliest(each.token, *each.logprobs) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _bytes(self, token: int) -> bytes:
        if (tokenizer := self._preparer.byte_tokenizer) is not None:
            return tokenizer.decode_bytes([token])
        return str(self._preparer.tokenizer.decode([token])).encode()


def _text(spelled: bytes) -> str:
    """A token that is part of a character is written as OpenAI writes it."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
