"""Answer or continue a prompt with a quantized model."""

import argparse

from awq.cli import answers
from awq.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    through = "sent through the chat template, if the model has one"
    parser.add_argument("--prompt", metavar="TEXT", required=True, help=through)
    answers.add_arguments(parser, max_new_tokens=128)


def run(args: argparse.Namespace) -> int:
    if not args.prompt.strip():
        raise InputError("The prompt is empty. Give some text with --prompt.")
    answers.check_text(args.prompt)
    prompter = answers.Prompter(args)
    tokens = prompter.encode([{"role": "user", "content": args.prompt}])
    answers.Answerer(args, prompter).answer(tokens, answers.Printer(prompter.tokenizer))
    return 0
