"""Quantize a model on text like that which it will see.

Usage: python examples/custom_calibration.py MODEL OUT FILE [FILE ...]
"""

import argparse
from pathlib import Path

from awq import AutoAWQForCausalLM

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model", help="a folder or a hub id")
parser.add_argument("out", help="a new folder")
parser.add_argument("files", nargs="+", type=Path, help="documents or source code, in UTF-8")
args = parser.parse_args()

# Any iterable of strings, chats or token ids will do, as will a file's path or a data set's name.
# Long documents are cut into samples and short ones are packed together.
documents = (file.read_text(encoding="utf-8") for file in args.files)

model = AutoAWQForCausalLM.from_pretrained(args.model)
model.quantize(quant_config={"q_group_size": 64}, calib_data=documents, max_calib_samples=64, max_calib_seq_len=512)
model.save_quantized(args.out)
print(f"Saved to {args.out}")
