"""Quantize a model, as a script for AutoAWQ would.

Usage: python examples/quantize.py MODEL OUT
"""

import argparse

from awq import AutoAWQForCausalLM

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model", help="a folder or a hub id")
parser.add_argument("out", help="a new folder")
args = parser.parse_args()

model = AutoAWQForCausalLM.from_pretrained(args.model)
model.quantize()  # the model writes its own calibration text, and the group size is the largest that fits
model.save_quantized(args.out)  # with the tokenizer, and a model card that says what was lost
print(f"Saved to {args.out}")
