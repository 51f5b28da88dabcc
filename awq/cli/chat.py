"""Talk with a quantized model."""

import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from awq.cli import answers
from awq.cli.arguments import add_kv_bits, at_least
from awq.errors import CheckpointError, InputError
from awq.support.messages import get_logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = get_logger(__name__)

ANSWER_SHARE = 4  # old turns are dropped to leave the answer at least a quarter of the context, if it may need that


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a quantized model's folder or hub id")
    add("--max-new-tokens", metavar="N", type=at_least(1), default=1024, help="of each answer (default: %(default)s)")
    add_kv_bits(parser)


def run(args: argparse.Namespace) -> int:
    from awq.checkpoint.reader import Checkpoint
    from awq.hf.text.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(Checkpoint(args.model))
    if not tokenizer.chat_template:
        raise CheckpointError(f"{args.model} has no chat template. Use an instruction-tuned model, or `awq generate`.")
    chat = Session(args.model, tokenizer, args.max_new_tokens, args.kv_bits)
    for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
        if line == "/exit":
            break
        if line == "/clear":
            chat.messages.clear()
        elif line:
            _reply(chat, line)
    return 0


class Session:
    """A chat. The engine keeps the earlier turns' cache, and prefills only what the template adds or changes."""

    def __init__(
        self, path: str, tokenizer: "PreTrainedTokenizerBase", max_new_tokens: int, kv_bits: int | None
    ) -> None:
        import torch

        from awq.auto import AutoAWQForCausalLM
        from awq.engine.mirror.generate import MirroredEngine
        from awq.hf.context import context_length

        self.messages: answers.Messages = []
        self._tokenizer, self._max_new_tokens = tokenizer, max_new_tokens
        model = AutoAWQForCausalLM.from_quantized(path, fuse_layers=False).model
        self._engine = MirroredEngine(model, reuse_cache=True, kv_bits=kv_bits)
        self._context = context_length(self._engine.model.config) or sys.maxsize
        # Some chat models name the token that ends a turn only in their tokenizer.
        stops = (self._engine.model.generation_config.eos_token_id, tokenizer.eos_token_id)
        self._stop_tokens = [int(token) for ids in stops if ids is not None for token in torch.tensor(ids).flatten()]

    def reply(self, line: str) -> None:
        """Prints the answer to a line. One that is interrupted stays in the chat as far as it got."""
        from awq.hf.text.tokens import check_vocabulary

        answers.check_text(line)
        messages, tokens = self._fitting([*self.messages, {"role": "user", "content": line}])
        check_vocabulary(self._engine.model, tokens)
        printer = answers.Printer(self._tokenizer)
        count = min(self._max_new_tokens, self._context - len(tokens))
        settings = {"max_new_tokens": count, "eos_token_id": self._stop_tokens or None}
        try:
            answers.answer(self._engine.generate, self._engine.model.device, tokens, printer, **settings)
        except KeyboardInterrupt:
            printer.end()
            if not sys.stdin.isatty():
                raise
        self.messages = [*messages, {"role": "assistant", "content": printer.text}]

    def _fitting(self, messages: answers.Messages) -> tuple[answers.Messages, list[int]]:
        limit = self._context - max(1, min(self._max_new_tokens, self._context // ANSWER_SHARE))
        first = 0
        while len(tokens := answers.encode(self._tokenizer, messages[first:])) > limit and first + 1 < len(messages):
            first += 2
        if len(tokens) >= self._context:
            raise InputError(
                f"The message has {len(tokens)} tokens, and the model's context holds {self._context}. Shorten it."
            )
        if first:
            logger.warning("The model's context is full, so it forgets the oldest turns (%d of them).", first // 2)
        return messages[first:], tokens


def _reply(chat: Session, line: str) -> None:
    try:
        chat.reply(line)
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        logger.error("%s", error)  # a person can try again, and shouldn't lose the chat


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and a history
    logger.info("Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves.")
    while True:
        try:
            yield input(">>> ").strip()
        except EOFError:
            sys.stderr.write("\n")
            return


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    return (line.strip() for line in sys.stdin)
