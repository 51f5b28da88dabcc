"""What `awq generate` and `awq chat` share: their flags, text into tokens, and an answer onto stdout."""

import argparse
import io
import sys
from typing import TYPE_CHECKING, Any

from awq.cli.arguments import add_drafts, add_kv_bits, add_opening, at_least, number, opening_of
from awq.errors import AWQError, CheckpointError, InputError
from awq.support.messages import get_logger, inert, summary
from awq.support.startup import importing

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = get_logger(__name__)

Messages = list[dict[str, str]]

FILTERS = ("temperature", "top_k", "top_p", "min_p")  # any of these turns sampling on


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add, share = parser.add_argument, number("from 0 to 1", lambda value: 0 <= value <= 1)
    add("model", metavar="DIR", help="a model's folder or hub id")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", metavar="N", type=at_least(1), default=max_new_tokens, help="(default: %(default)s)")
    add("--adapter", metavar="DIR", help="a LoRA adapter that peft saved")
    add_drafts(parser)
    add_kv_bits(parser)
    add_opening(parser)
    add = parser.add_argument_group("sampling", "The defaults are those of the model's generation config.").add_argument
    add("--temperature", metavar="X", type=number("of at least 0", lambda value: value >= 0), help="0 for greedy")
    add("--top-k", metavar="N", type=at_least(0), help="0 for all tokens")
    add("--top-p", metavar="X", type=share)
    add("--min-p", metavar="X", type=share)
    add("--repetition-penalty", metavar="X", type=number("above 0", lambda value: value > 0), help="1 for none")
    add("--seed", metavar="N", type=at_least(0), help="makes a sampled answer repeat")


def check_text(prompt: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("The prompt has bytes that aren't text in this terminal's encoding. Give it in UTF-8.")


class Prompter:
    """Messages as tokens: through the chat template, or without one, the last message as it is."""

    def __init__(self, args: argparse.Namespace) -> None:
        check_text(args.system or "")
        with importing():
            from awq.checkpoint.reader import Checkpoint
            from awq.hf.text.prompt import ChatEncoder
            from awq.hf.text.tokenizer import load_tokenizer

            self.source = Checkpoint(args.model, **opening_of(args))
            self.tokenizer = load_tokenizer(self.source)
        self._chats = ChatEncoder(self.tokenizer)
        self._system = [] if args.system is None else [{"role": "system", "content": args.system}]
        if self._system and not self.tokenizer.chat_template:
            raise InputError(f"{args.model} has no chat template, so it takes no --system. Put that in the prompt.")

    def encode(self, messages: Messages) -> list[int]:
        if self.tokenizer.chat_template:
            tokens = self._chats.tokens(self._chats.render(self._system + messages))
        else:
            tokens = self.tokenizer(messages[-1]["content"], verbose=False)["input_ids"]
        if not tokens:
            raise InputError("The model's tokenizer finds no tokens in the prompt. Give other text.")
        return tokens


class Printer:
    """A streamer that writes an answer to stdout in whole characters, and keeps its `tokens` and its `text`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        from awq.hf.text.stream import Detokenizer, special_tokens

        self.text, self.tokens = "", list[int]()
        self._detokenizer = Detokenizer(tokenizer, special_tokens(tokenizer))
        self._has_prompt = self._is_open = self._is_interrupted = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a Windows code page can't show all that a model writes

    def put(self, tokens: Any) -> None:
        if self._has_prompt:
            self.tokens += (new := tokens.flatten().tolist())
            self._write("".join(map(self._detokenizer.add, new)))
        self._has_prompt = self._is_open = True
        if self._is_interrupted:
            raise KeyboardInterrupt

    def interrupt(self, *_: object) -> None:
        """A handler of Ctrl-C. The first waits for the next token, as the engine would lose its cache within a step."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._write(self._detokenizer.rest(), end="\n")

    def _write(self, piece: str, end: str = "") -> None:
        self.text += piece
        sys.stdout.write(inert(piece.replace("\r", "")) + end)  # a carriage return could overwrite the line
        sys.stdout.flush()


class Answerer:
    """The loaded model. Its cache keeps the earlier turns, so only what the template adds or changes is computed."""

    def __init__(self, args: argparse.Namespace, prompter: Prompter) -> None:
        import torch

        from awq.engine.mirror.generate import MirroredEngine
        from awq.hf.context import context_length
        from awq.runnable import load_runnable

        tokenizer, adapters = prompter.tokenizer, {"given": args.adapter} if args.adapter else {}
        runnable = load_runnable(prompter.source, tokenizer, adapters, args.draft)
        self._engine = MirroredEngine(runnable.model, reuse_cache=True, kv_bits=args.kv_bits)
        self._stop_tokens, self._max_new_tokens = runnable.stop_tokens, args.max_new_tokens
        self.context = context_length(runnable.model.config) or sys.maxsize
        optional = {"assistant_model": runnable.draft, "prompt_lookup_num_tokens": args.draft_tokens}
        self._settings = {name: value for name, value in optional.items() if value is not None} | _sampling(args)
        self._settings |= {
            "eos_token_id": sorted(runnable.stop_tokens) or None,
            "pad_token_id": 0,  # never used for a single prompt; transformers warns without one
            "num_beams": 1,  # beams can't be streamed
            "num_return_sequences": 1,
            "use_cache": True,  # AutoAWQ saved its models with the cache off
            "tokenizer": tokenizer,  # for a generation config's stop strings
        }
        if args.seed is not None:
            torch.manual_seed(args.seed % 2**64)

    def answer(self, tokens: list[int], printer: Printer) -> None:
        import torch

        from awq.engine.generation import check_prompt_length
        from awq.hf.text.tokens import check_vocabulary

        check_vocabulary(self._engine.model, tokens)
        check_prompt_length(len(tokens), self.context)
        ids, count = (
            torch.tensor([tokens], device=self._engine.model.device),
            min(self._max_new_tokens, self.context - len(tokens)),
        )
        try:
            self._engine.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, streamer=printer, **self._settings
            )
        except AWQError:
            raise
        except ValueError as error:
            raise CheckpointError(
                f"Can't generate: {summary(error)}. Check the model's generation_config.json."
            ) from error
        if len(printer.tokens) == count and printer.tokens[-1] not in self._stop_tokens:
            cause = "--max-new-tokens allows" if count == self._max_new_tokens else "the model's context holds"
            logger.warning("The answer was cut short after %d tokens, which is all that %s.", count, cause)


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in FILTERS if (value := getattr(args, name)) is not None}
    settings = {"do_sample": False} if args.temperature == 0 else {"do_sample": True, **given} if given else {}
    return settings if args.repetition_penalty is None else {**settings, "repetition_penalty": args.repetition_penalty}
