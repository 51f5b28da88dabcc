"""Answer or continue a prompt with a quantized model."""

import argparse

from awq.cli import answers
from awq.cli.arguments import add_kv_bits, at_least
from awq.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="a quantized model's folder or hub id")
    add("--prompt", metavar="TEXT", required=True, help="sent through the chat template, if the model has one")
    add("--max-new-tokens", metavar="N", type=at_least(1), default=128, help="(default: %(default)s)")
    add_kv_bits(parser)


def run(args: argparse.Namespace) -> int:
    if not args.prompt.strip():
        raise InputError("The prompt is empty. Give some text with --prompt.")
    answers.check_text(args.prompt)

    from awq.auto import AutoAWQForCausalLM
    from awq.checkpoint.reader import Checkpoint
    from awq.hf.context import context_length
    from awq.hf.text.tokenizer import load_tokenizer
    from awq.hf.text.tokens import check_vocabulary

    tokenizer = load_tokenizer(Checkpoint(args.model))
    tokens = answers.encode(tokenizer, [{"role": "user", "content": args.prompt}])
    model = AutoAWQForCausalLM.from_quantized(args.model, kv_bits=args.kv_bits)
    check_vocabulary(model.model, tokens)
    context = context_length(model.config) or len(tokens) + args.max_new_tokens
    if context <= len(tokens):
        raise InputError(f"The prompt has {len(tokens)} tokens, and the model's context holds {context}. Shorten it.")

    count = min(args.max_new_tokens, context - len(tokens))
    answers.answer(model.generate, model.device, tokens, answers.Printer(tokenizer), max_new_tokens=count)
    return 0
