"""Train a LoRA adapter on a quantized model, save it, load it and generate. It needs peft.

Usage: python examples/lora.py DIR TEXT_FILE OUT
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from awq import AutoAWQForCausalLM

BATCH, LENGTH = 4, 64  # samples, and tokens in each

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("checkpoint", help="a folder or a hub id")
parser.add_argument("text", type=Path, help=f"at least {LENGTH} tokens of UTF-8 text to train on")
parser.add_argument("out", help="a folder for the adapter")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

base = AutoAWQForCausalLM.from_quantized(args.checkpoint, fuse_layers=False).model
tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
samples = tokens.unfold(0, LENGTH, LENGTH).to(base.device)

torch.manual_seed(0)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
model.train()
for step in range(args.steps):
    batch = samples[torch.randint(len(samples), [BATCH])]
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"Step {step + 1}: loss {loss.item():.3f}")
model.save_pretrained(args.out)

tuned = PeftModel.from_pretrained(AutoAWQForCausalLM.from_quantized(args.checkpoint).model, args.out)
print(tokenizer.decode(tuned.generate(input_ids=samples[:1, :8], max_new_tokens=32)[0]))
