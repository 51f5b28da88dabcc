"""Rows for the sampler, and seeded cases that are checked against its reference."""

import random

import torch
from support.matmuls import normal

from awq.ops import sampling
from awq.ops.kv_cache import PAGE_SLOTS
from awq.ops.sampling import reference
from awq.ops.sampling.rows import ROW, ROW_WORDS, SamplingInputs, SamplingRow

INT32 = torch.iinfo(torch.int32)


def inputs_of(rows, vocabulary, device, text=(), pages=(0,), biases=(), masks=None):
    """`biases` are pairs of a token and a value."""
    settings = torch.frombuffer(bytearray(b"".join(ROW.pack(*row) for row in rows)), dtype=torch.int32)
    tokens, values = zip(*biases, strict=True) if biases else ((), ())
    lists = (torch.tensor(each, dtype=torch.int32) for each in (text, pages, tokens))
    masks = torch.empty(0, -(-vocabulary // 32), dtype=torch.int32) if masks is None else masks
    tensors = (settings.view(-1, ROW_WORDS), *lists, torch.tensor(values, dtype=torch.float32), masks)
    return SamplingInputs(*(tensor.to(device) for tensor in tensors))


def sampled(logits, inputs, function=sampling.sample):
    return function(logits, inputs, torch.empty(len(logits), dtype=torch.int32, device=logits.device)).tolist()


def check_random_rows(count, vocabulary, dtype, device, seed=0):
    """Every mix of settings, with indices that may point anywhere. In 16 bits many logits tie."""
    rng = random.Random(seed)

    def index(end):
        return rng.choice([INT32.min, INT32.max, *rng.choices(range(-2, end + 2), k=12)])

    def row():
        penalties = [rng.choice(each) for each in ([1, 1, 0.5, 2], [0, 0, -1, 2], [0, 0, 0.25])]
        filters = [rng.choice(each) for each in ([0, 0.5, 1, 1, 4], [1, 1, 0, 0.3, 0.9], [0, 0, 0.05, 1])]
        top_k = rng.choice([0, 0, 1, 2, 50, 1000, 1500, vocabulary + 1])
        text = index(100), rng.choice([0, PAGE_SLOTS, index(300)]), index(200)
        return SamplingRow(rng.getrandbits(64), *filters, *penalties, top_k, *text, index(9), index(9), index(3))

    logits = (normal(count, vocabulary, seed=seed) * 2).to(device, dtype)
    likely = logits.float().mean(0).topk(min(vocabulary, 30)).indices.tolist()
    logits[:, likely] += 4
    text = [rng.choice([*likely, index(vocabulary)]) for _ in range(4 * PAGE_SLOTS)]
    biased = rng.sample([*likely, -1, vocabulary, INT32.min, INT32.max], min(len(likely), 9))
    biases = [(token, rng.choice([-torch.inf, -2, 3])) for token in biased]
    words = [[rng.randint(INT32.min, INT32.max) for _ in range(-(-vocabulary // 32))] for _ in range(3)]
    masks, pages = torch.tensor(words, dtype=torch.int32), [2, 0, index(4), 3]
    inputs = inputs_of([row() for _ in range(count)], vocabulary, device, text, pages, biases, masks)
    assert sampled(logits, inputs) == sampled(logits, inputs, reference.sample)
