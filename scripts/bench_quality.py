"""Quantizes a model once for each step of the method, and measures each result on three kinds of text.

Run `python scripts/bench_quality.py --help` for the options. docs/quality.md has the figures. It holds the original's
predictions in memory, as 16-bit logarithms: 2.3 GB for a vocabulary of 50,000.
"""

import argparse
import copy
import importlib
import inspect
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus
from awq.hf.install import install
from awq.hf.text.tokens import encode
from awq.quant.choices import SCHEMES, W4A16
from awq.quant.grid import Grid
from awq.quant.metrics import compare
from awq.quant.spec import WeightSpec
from awq.quantize.job import Job
from awq.quantize.options import EFFORTS, Options
from awq.quantize.run.distributed import Workers
from awq.quantize.run.source import InMemory
from awq.quantize.solve.gptq import round_to_nearest
from awq.quantize.trace.blocks import find_blocks

FAST, DEFAULT, BEST = EFFORTS.values()
STEPS = {  # each adds to the one before
    "nearest": None,
    "feedback": replace(FAST, scales=False, grids=1),
    "scales": replace(FAST, grids=1),
    "fast": FAST,
    "search": replace(DEFAULT, refits=False),
    "default": DEFAULT,
    "weighed": replace(BEST, tunes=False, learns=False, written_share=0),
    "tuned": replace(BEST, written_share=0),  # for W4A8 and W4A4, that is learning the transforms
    "best": BEST,
}
GROUP_SIZE = 64
SAMPLES, LENGTH = 32, 512
TEST_SAMPLES, TEST_LENGTH = 16, 1024
MODULES = ("configparser", "difflib", "fractions", "heapq", "ipaddress", "pickle", "shutil", "tarfile")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def main() -> None:
    args = parse_arguments()
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    stored = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    original = copy.deepcopy(stored).float()
    test = torch.tensor(encode(tokenizer, args.test.read_text(encoding="utf-8"))[: TEST_SAMPLES * TEST_LENGTH])
    texts = {
        "test": list(test.split(TEST_LENGTH)),
        "code": [middle(encode(tokenizer, inspect.getsource(importlib.import_module(name)))) for name in MODULES],
        "chat": [torch.tensor(encode(tokenizer, chat)) for chat in chats()],
    }
    expected = {key: [predict(original, row).log_softmax(-1).half() for row in rows] for key, rows in texts.items()}
    print(", ".join(f"{sum(map(len, rows))} tokens of {kind}" for kind, rows in texts.items()))
    print("| Step | KL | Top-1 | Perplexity | KL, code | KL, chat | CPU minutes |", flush=True)
    for step in args.steps:
        model, start = copy.deepcopy(original), time.process_time()
        quantize(model, stored, tokenizer, args.calib, step, args.scheme)
        minutes = (time.process_time() - start) / 60
        on_test, on_code, on_chat = (
            compare((predict(model, row), logits, row[1:]) for row, logits in zip(rows, expected[kind], strict=True))
            for kind, rows in texts.items()
        )
        figures = f"{on_test.kl:.4f} | {on_test.top1:.1%} | {on_test.perplexity:.2f}"
        print(f"| {step} | {figures} | {on_code.kl:.4f} | {on_chat.kl:.4f} | {minutes:.1f} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a dense model's folder or hub id")
    parser.add_argument("calib", type=Path, help="the text whose start to calibrate on")
    parser.add_argument("test", type=Path, help="the text to measure on")
    parser.add_argument("--steps", choices=STEPS, nargs="+", default=list(STEPS), help="all by default")
    parser.add_argument("--scheme", choices=SCHEMES, default=W4A16, help="`nearest` is always of w4a16")
    return parser.parse_args()


def middle(tokens: list[int]) -> Tensor:
    return torch.tensor(tokens[len(tokens) // 2 :][:LENGTH])


def chats() -> list[str]:
    """The chat model's greedy answers, in its template."""
    tokenizer: Any = AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    written = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
    answers = [{"role": "assistant", "content": text} for text in tokenizer.batch_decode(written, True)]
    return tokenizer.apply_chat_template([[*q, a] for q, a in zip(asked, answers, strict=True)], tokenize=False)


def predict(model: Any, row: Tensor) -> Tensor:
    return model(input_ids=row[None], use_cache=False).logits[0, :-1]


def quantize(model: Any, stored: Any, tokenizer: Any, calib: Path, step: str, scheme: str) -> None:
    """Give the fp32 `model` the layers that a checkpoint of `stored` would hold."""
    effort = STEPS[step]
    if effort is None:
        grid = Grid(WeightSpec(GROUP_SIZE))
        for block in find_blocks(model).values():
            for weight in (matrix(layer) for layer in block.modules() if isinstance(layer, torch.nn.Linear | Conv1D)):
                weight.copy_(round_to_nearest(weight[None], grid).dequantize(grid)[0])
        return
    with patch.dict(EFFORTS, {step: effort}):
        options = Options(scheme, GROUP_SIZE if scheme == W4A16 else None, effort=step, samples=SAMPLES, length=LENGTH)
        job = Job(Checkpoint(stored.name_or_path), stored, InMemory(stored), options, Workers(torch.device("cpu")))
        start = encode(tokenizer, calib.read_text(encoding="utf-8"))[: SAMPLES * LENGTH]  # as the peers were given
        samples = job.draw_samples(lambda: tokenizer, Corpus([start]), effort.written_share)
        batches = job.embed(replace(samples, held_out=[]))
        for finished in (job.solve(index, batches) for index in range(len(job.blocks()))):
            for name, value in finished.parameters.items():
                model.get_parameter(name).copy_(value)
            install(model, finished.weights, finished.weights.__getitem__, job.plan.config.format)


def matrix(layer: Any) -> Tensor:
    """A view [outputs, inputs] of the weight."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


if __name__ == "__main__":
    main()
