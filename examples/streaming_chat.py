"""Chat with a quantized model, and print each answer as it is written.

Usage: python examples/streaming_chat.py DIR    (one message a line; Ctrl-D ends it)
"""

import argparse
import sys

from transformers import AutoTokenizer, TextStreamer

from awq import AutoAWQForCausalLM

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("checkpoint", help="a folder or a hub id")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

model = AutoAWQForCausalLM.from_quantized(args.checkpoint)
tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

chat = []
for line in sys.stdin:
    chat.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids.to(model.device)
    output = model.generate(tokens, max_new_tokens=args.max_new_tokens, streamer=streamer)
    answer = tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": str(answer)})
