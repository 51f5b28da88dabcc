"""Run an AWQ checkpoint through transformers' own interface.

Usage: python examples/with_transformers.py DIR PROMPT
"""

import argparse

from transformers import pipeline

import awq  # noqa: F401  (all that it takes, before or after transformers)

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("checkpoint", help="a folder or a hub id")
parser.add_argument("prompt")
args = parser.parse_args()

generator = pipeline("text-generation", args.checkpoint)
print(generator(args.prompt, max_new_tokens=32)[0]["generated_text"])
