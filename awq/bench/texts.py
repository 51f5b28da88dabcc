"""The texts that quality is measured on: a test file, and two kinds that are unlike the calibration text."""

import importlib
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from awq.hf.text.tokens import encode

MODULES = ("configparser", "difflib", "fractions", "heapq", "ipaddress", "pickle", "shutil", "tarfile")
CODE_TOKENS = 512  # from the middle of each
QUESTIONS = (
    "Why does bread go stale faster in the fridge?",
    "Write a short note to my landlord about a leaking tap.",
    "I have eggs, rice and spinach. What can I cook?",
    "Explain compound interest to a child.",
    "What should I see in three days in Lisbon?",
    "My laptop won't join the wifi. What should I try?",
    "Tell me a story about a lighthouse keeper.",
    "How do I get better at running?",
    "I can't decide between two job offers. How do I choose?",
    "What is the difference between a virus and a bacterium?",
    "Suggest a name for a bakery, and say why.",
    "A train goes 180 km in 2 hours. How far does it go in 5?",
    "How do I apologize to a friend?",
    "Give me some tips for learning Spanish.",
    "Is it worth repairing an old bicycle?",
    "Write a poem about the first snow.",
)
ANSWER_TOKENS = 128


def code(tokenizer: PreTrainedTokenizerBase) -> list[Tensor]:
    """Samples of Python's standard library."""
    modules = (encode(tokenizer, inspect.getsource(importlib.import_module(name))) for name in MODULES)
    return [torch.tensor(tokens[len(tokens) // 2 :][:CODE_TOKENS]) for tokens in modules]


def chat(tokenizer: PreTrainedTokenizerBase, chat_model: str, device: torch.device) -> list[Tensor]:
    return [torch.tensor(encode(tokenizer, text)) for text in _chats(chat_model, device)]


def _chats(chat_model: str, device: torch.device) -> list[str]:
    """The chat model's greedy answers, in its template."""
    tokenizer: Any = AutoTokenizer.from_pretrained(chat_model, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(chat_model, dtype=torch.float32).to(device)
    asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(device)
    written = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
    answers = [{"role": "assistant", "content": text} for text in tokenizer.batch_decode(written, True)]
    return tokenizer.apply_chat_template([[*q, a] for q, a in zip(asked, answers, strict=True)], tokenize=False)
