"""Answer or continue a prompt with a quantized model."""

import argparse
import io
import sys
from typing import TYPE_CHECKING

from awq.cli.arguments import at_least
from awq.errors import AWQError, CheckpointError, InputError
from awq.messages import summary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a quantized model's folder or hub id")
    add("--prompt", metavar="TEXT", required=True, help="sent through the chat template, if the model has one")
    add("--max-new-tokens", metavar="N", type=at_least(1), default=128, help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if not args.prompt.strip():
        raise InputError("The prompt is empty. Give some text with --prompt.")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        raise InputError("The prompt has bytes that aren't text in this terminal's encoding. Give it in UTF-8.")

    import torch
    from transformers import TextStreamer

    from awq.auto import AutoAWQForCausalLM
    from awq.models import text
    from awq.models.checkpoint import Checkpoint
    from awq.models.load import load_tokenizer

    tokenizer = load_tokenizer(Checkpoint(args.model))
    tokens = _encode_prompt(tokenizer, args.prompt)
    model = AutoAWQForCausalLM.from_quantized(args.model)
    text.check_vocabulary(model.model, tokens)
    context = text.context_length(model.config) or len(tokens) + args.max_new_tokens
    if context <= len(tokens):
        raise InputError(f"The prompt has {len(tokens)} tokens, and the model's context holds {context}. Shorten it.")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows code page can't show all that a model writes
    input_ids = torch.tensor([tokens], device=model.device)
    try:
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=min(args.max_new_tokens, context - len(tokens)),
            pad_token_id=0,  # never used for a single prompt; transformers warns without one
            num_beams=1,  # beams can't be streamed
            use_cache=True,  # AutoAWQ saved its models with the cache off
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
    except AWQError:
        raise
    except ValueError as error:
        raise CheckpointError(f"Can't generate: {summary(error)}. Check the model's generation_config.json.") from error
    return 0


def _encode_prompt(tokenizer: "PreTrainedTokenizerBase", prompt: str) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        try:
            prompt = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program
            raise CheckpointError(f"The model's chat template fails: {summary(error)}. Repair or remove it.") from error
    tokens = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]
    if not tokens:
        raise InputError("The model's tokenizer finds no tokens in the prompt. Give other text.")
    return tokens
