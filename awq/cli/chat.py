"""Talk with a quantized model."""

import argparse
import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Iterator

from awq.cli import answers
from awq.errors import CheckpointError, InputError
from awq.support.messages import get_logger

logger = get_logger(__name__)

ANSWER_SHARE = 4  # old turns are dropped to leave the answer at least a quarter of the context, if it may need that


def add_arguments(parser: argparse.ArgumentParser) -> None:
    answers.add_arguments(parser, max_new_tokens=1024)


def run(args: argparse.Namespace) -> int:
    prompter = answers.Prompter(args)
    if not prompter.tokenizer.chat_template:
        raise CheckpointError(f"{args.model} has no chat template. Use an instruction-tuned model, or `awq generate`.")
    chat = Session(prompter, answers.Answerer(args, prompter), args.max_new_tokens)
    for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
        if line == "/exit":
            break
        if line == "/clear":
            chat.messages.clear()
        elif line:
            _reply(chat, line)
    return 0


class Session:
    def __init__(self, prompter: answers.Prompter, answerer: answers.Answerer, max_new_tokens: int) -> None:
        self.messages: answers.Messages = []
        self._prompter, self._answerer, self._max_new_tokens = prompter, answerer, max_new_tokens
        self._context = answerer.context

    def reply(self, line: str) -> None:
        """Prints the answer to a line. One that is interrupted stays in the chat as far as it got."""
        answers.check_text(line)
        messages, tokens = self._fitting([*self.messages, {"role": "user", "content": line}])
        printer = answers.Printer(self._prompter.tokenizer)
        handler = signal.signal(signal.SIGINT, printer.interrupt) if sys.stdin.isatty() else None
        try:
            self._answerer.answer(tokens, printer)
        except KeyboardInterrupt:
            printer.end()
            if not sys.stdin.isatty():
                raise
        finally:
            if handler is not None:
                signal.signal(signal.SIGINT, handler)
        self.messages = [*messages, {"role": "assistant", "content": printer.text}]

    def _fitting(self, messages: answers.Messages) -> tuple[answers.Messages, list[int]]:
        limit = self._context - max(1, min(self._max_new_tokens, self._context // ANSWER_SHARE))
        first = 0
        while len(tokens := self._prompter.encode(messages[first:])) > limit and first + 1 < len(messages):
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
