"""What speculation gains or costs on a trained model: on editing a file, and on free prose."""

import colorsys
import heapq
import inspect
import statistics
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import torch

from awq.bench.report import Report
from awq.checkpoint.reader import Checkpoint
from awq.engine.mirror.generate import MirroredEngine
from awq.errors import CheckpointError
from awq.hf.text.prompt import ChatEncoder
from awq.hf.text.tokenizer import load_tokenizer
from awq.runnable import load_runnable

# Functions of Python's own library, and a name in each.
FILES = ((colorsys.rgb_to_hsv, "maxc"), (heapq.nsmallest, "result"), (textwrap.indent, "prefix"))
TOPICS = (
    "Write a long story about a lighthouse keeper who finds a letter.",
    "Explain in an essay how cities changed when railways arrived.",
    "Write a long letter to a friend about a walk through the mountains.",
)


def tasks() -> dict[str, list[str]]:
    edit = (
        "```python\n{}```\n\nRename the variable `{}` to `value`. Reply with the whole edited code, and nothing else."
    )
    return {"edit": [edit.format(inspect.getsource(function), name) for function, name in FILES], "prose": list(TOPICS)}


def run(path: str, draft: str | None, new_tokens: int, repeats: int) -> Iterator[Report]:
    """Whole greedy calls, prefill included, with drafts and without in turns."""
    tokenizer = load_tokenizer(source := Checkpoint(path))
    if not tokenizer.chat_template:
        raise CheckpointError(f"{path} has no chat template. Use an instruction-tuned model.")
    runnable, chats = load_runnable(source, tokenizer, {}, draft), ChatEncoder(tokenizer)
    engine = MirroredEngine(runnable.model)
    ways = [{"prompt_lookup_num_tokens": 0}, {"assistant_model": runnable.draft}]
    fixed = {
        "do_sample": False,
        "max_new_tokens": new_tokens,
        "eos_token_id": sorted(runnable.stop_tokens),
        "pad_token_id": 0,
    }

    def rate(settings: dict[str, Any], prompts: list[list[int]]) -> float:
        if draft is not None:  # taking or leaving a draft model drops the recorded passes
            engine.generate(torch.tensor(prompts[:1]), **fixed, **settings)
        start, tokens = time.perf_counter(), 0
        for prompt in prompts:
            ids = torch.tensor([prompt])
            tokens += engine.generate(ids, attention_mask=torch.ones_like(ids), **fixed, **settings).shape[1] - len(
                prompt
            )
        return tokens / (time.perf_counter() - start)

    for task, texts in tasks().items():
        prompts = [chats.tokens(chats.render([{"role": "user", "content": text}])) for text in texts]
        rates = [[rate(settings, prompts) for settings in ways] for _ in range(1 + repeats)]  # the first warms up
        plain, drafted = map(statistics.median, zip(*rates[1:], strict=True))
        yield {"task": task, "tokens_per_second": plain, "with_drafts": drafted, "ratio": drafted / plain}
