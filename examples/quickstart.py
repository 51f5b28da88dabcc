"""Quantize a small chat model, see what it gained and lost, and ask it a question.

Usage: python examples/quickstart.py [MODEL [OUT]]
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

from awq import AutoAWQForCausalLM
from awq.evaluate import evaluate

HELD_OUT = Path(__file__).with_name("held_out.txt")
QUESTION = "What is the capital of France, and what is it known for?"

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("out", nargs="?", type=Path, default=Path("quickstart-awq"))
args = parser.parse_args()

# With no calib_data the model writes its own calibration text. The defaults write more, and lose less.
model = AutoAWQForCausalLM.from_pretrained(args.model)
size_before = sum(parameter.nbytes for parameter in model.parameters())
model.quantize(max_calib_samples=32, max_calib_seq_len=128)
model.save_quantized(args.out, overwrite=True)
size_after = sum(file.stat().st_size for file in args.out.glob("*.safetensors"))

quality = evaluate(args.out, args.model, HELD_OUT, samples=2, seq_len=512)

model = AutoAWQForCausalLM.from_quantized(args.out)
tokenizer = AutoTokenizer.from_pretrained(args.out)
chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").to(model.device)
output = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=64)
answer = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

print(f"\nSaved to  {args.out}")
print(f"Size      {size_before / 1e6:.0f} MB before, {size_after / 1e6:.0f} MB after (the embeddings stay in 16 bits)")
print(f"KL        {quality.kl:.3f} nats from the original, on {quality.tokens} tokens not used for calibration")
print(f"Question  {QUESTION}")
print(f"Answer    {answer}")
