"""What `awq generate` and `awq chat` share: text into tokens, and an answer onto stdout."""

import io
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from awq.errors import AWQError, CheckpointError, InputError
from awq.support.messages import inert, summary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, str]]


def check_text(prompt: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("The prompt has bytes that aren't text in this terminal's encoding. Give it in UTF-8.")


def encode(tokenizer: "PreTrainedTokenizerBase", messages: Messages) -> list[int]:
    """The messages' tokens through the chat template, or without one, the last message's as it is."""
    prompt = messages[-1]["content"]
    if tokenizer.chat_template:
        try:
            prompt = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program
            raise CheckpointError(f"The model's chat template fails: {summary(error)}. Repair or remove it.") from error
    tokens = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    if not tokens:
        raise InputError("The model's tokenizer finds no tokens in the prompt. Give other text.")
    return tokens


class Printer:
    """A streamer that writes an answer to stdout in whole characters, and keeps it in `text`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.text = ""
        self.tokenizer = tokenizer
        # Not tokenizers' DecodeStream (0.22 and 0.23): with byte fallback it raises on every token after a stray byte
        # that follows a printed one, it can't flush a text that ends within a character, and it needs a Rust tokenizer.
        self._tokens: list[int] = []  # the last written ones, which decide how the rest are spaced, and the rest
        self._written = 0
        self._is_open = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a Windows code page can't show all that a model writes

    def put(self, tokens: Any) -> None:
        self._is_open = True
        if tokens.dim() == 1:  # the prompt has two axes
            self._tokens += tokens.tolist()
            if (piece := self._unwritten()) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                self._tokens = self._tokens[self._written :]
                self._written = len(self._tokens)
                self._write(piece)

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._write(self._unwritten(), end="\n")

    def _unwritten(self) -> str:
        before, after = (
            str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
            for tokens in (self._tokens[: self._written], self._tokens)
        )
        return after[len(before) :]

    def _write(self, piece: str, end: str = "") -> None:
        self.text += piece
        sys.stdout.write(inert(piece.replace("\r", "")) + end)  # a carriage return could overwrite the line
        sys.stdout.flush()


def answer(generate: Callable[..., Any], device: Any, tokens: list[int], printer: Printer, **settings: Any) -> None:
    import torch

    input_ids = torch.tensor([tokens], device=device)
    try:
        generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            pad_token_id=0,  # never used for a single prompt; transformers warns without one
            num_beams=1,  # beams can't be streamed
            num_return_sequences=1,
            use_cache=True,  # AutoAWQ saved its models with the cache off
            streamer=printer,
            tokenizer=printer.tokenizer,  # for a generation config's stop strings
            **settings,
        )
    except AWQError:
        raise
    except ValueError as error:
        raise CheckpointError(f"Can't generate: {summary(error)}. Check the model's generation_config.json.") from error
