"""Tiny quantized models for the engine, and a judge of its tokens that allows for a dtype's rounding."""

import torch
from support.tiny import tiny_model
from torch import nn

from awq.formats.plain import QuantizedWeight
from awq.models.tree import replace
from awq.modules.linear import QuantLinear

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # of the logits' spread


def to_nearest(linear, group_size):
    groups = linear.weight.detach().float().unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2) / 7).half()
    q = (groups / scales[..., None]).round().add(8).to(torch.uint8).flatten(1)
    return QuantLinear(QuantizedWeight(q, torch.full_like(scales, 8, dtype=torch.uint8), scales), linear.bias)


def small_model(device, model_type="llama", dtype=None, group_size=32, skip=(), **settings):
    """A transformers model with 4-bit layers, heads that the GPU's attention takes, and no stop token."""
    model = tiny_model(model_type, **{"head_dim": 32, "attn_implementation": "eager", **settings})
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and not name.endswith(("lm_head", *skip)):
            replace(model, name, to_nearest(module, group_size))
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    for parameter in model.parameters():  # not `to`, which would round the rotary frequencies
        parameter.data = parameter.data.to(dtype)
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False).to(device).eval()


def left_padded(prompts, device):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def prompts_of(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 259, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def expected_logits(model, prompt, answer):
    """transformers' logits for each token of the answer, with the sequence alone and no cache."""
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    return model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, len(prompt) - 1 :].float().cpu()


def assert_greedy(model, prompts, output, count, process=lambda ids, scores: scores):
    """Each new token is the best one, or as good within the dtype's rounding."""
    assert output.shape == (len(prompts), max(map(len, prompts)) + count)
    for prompt, row in zip(prompts, output.tolist(), strict=True):
        answer = row[-count:]
        assert row[-count - len(prompt) : -count] == prompt
        for index, logits in enumerate(expected_logits(model, prompt, answer)):
            slack = 4 * TOLERANCE[model.dtype] * logits.std()
            scores = process(torch.tensor([prompt + answer[:index]]), logits[None])[0]
            assert scores[answer[index]] >= scores.max() - slack, (prompt, index)


class Recorder:
    """A streamer. It raises `error` at the step numbered `fail_at`."""

    def __init__(self, fail_at=None, error=KeyboardInterrupt):
        self.values, self.ends, self._fail_at, self._error = [], 0, fail_at, error

    def put(self, value):
        if len(self.values) == self._fail_at:
            raise self._error
        self.values.append(value)

    def end(self):
        self.ends += 1
