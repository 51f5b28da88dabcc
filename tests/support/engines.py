"""Tiny quantized models for the engine, and a judge of its tokens that allows for a dtype's rounding."""

import dataclasses

import torch
from support.tiny import tiny_model
from support.transformed import transform_for
from torch import nn

from awq.engine import generation
from awq.engine.generation import Engine, EngineOptions, inference
from awq.engine.mirror.snapshot import Snapshot
from awq.engine.step import Step
from awq.formats.plain import QuantizedWeight, apply_factors
from awq.formats.transformed import INPUT_BITS
from awq.hf.install import replace_experts
from awq.hf.tree import replace
from awq.modules.experts import NAMES
from awq.modules.quant_linear import QuantLinear

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # of the logits' spread

_FOUR_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**_FOUR_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 160, "hidden_size": 128},
    "qwen3_moe": {**_FOUR_EXPERTS, "num_experts": 4, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "hidden_size": 128},
    "deepseek_v3": {
        **_FOUR_EXPERTS,
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
}


def rounded(weight, group_size):
    groups = weight.detach().float().unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2) / 7).clamp_min(1e-4).half()
    q = (groups / scales[..., None]).round().add(8).to(torch.uint8).flatten(1)
    return QuantizedWeight(q, torch.full_like(scales, 8, dtype=torch.uint8), scales)


def to_nearest(linear, group_size):
    return QuantLinear(rounded(linear.weight, group_size), linear.bias)


def with_transform(linear, name, bits):
    transform = transform_for(name, linear.in_features, bits)
    weight = rounded(apply_factors(linear.weight, transform.left, transform.right), linear.in_features)
    return QuantLinear(dataclasses.replace(weight, transform=transform), linear.bias)


def sparse_blocks(model):
    return [module for module in model.modules() if hasattr(module, "experts")]


def expert_matrices(block):
    """Views of each expert's gate, up and down, in transformers 5 or 4."""
    experts = block.experts
    if not isinstance(experts, nn.ModuleList):
        return [(*both.chunk(2), down) for both, down in zip(experts.gate_up_proj, experts.down_proj, strict=True)]
    names = ("w1", "w3", "w2") if hasattr(experts[0], "w1") else NAMES
    return [[getattr(expert, name).weight for name in names] for expert in experts]


@torch.no_grad()
def quantize_experts(model, group_size=32, dequantized_into=None):
    for block, twin in zip(sparse_blocks(model), sparse_blocks(dequantized_into or model), strict=True):
        experts = [[rounded(matrix, group_size) for matrix in expert] for expert in expert_matrices(block)]
        for matrices, expert in zip(expert_matrices(twin), experts, strict=True):
            for matrix, weight in zip(matrices, expert, strict=True):
                matrix.copy_(weight.dequantize())
        replace_experts(block, experts)


def mixture_model(model_type, **settings):
    return tiny_model(model_type, **{"head_dim": 32, **MIXTURES.get(model_type, {}), **settings})


@torch.no_grad()
def separate_the_routing(model):
    """Rounding could swap two experts that nearly tie, and change a token's logits by far more than any tolerance.

    So routers get channels of their own, which no layer writes to, and in which each token has values far apart.
    """
    count, embeddings = len(sparse_blocks(model)[0].gate.weight), model.model.embed_tokens.weight
    ranks = torch.rand(len(embeddings), count, generator=torch.Generator().manual_seed(0)).argsort(dim=1)
    embeddings[:, :count] = ranks / count
    for name, parameter in model.named_parameters():
        if any(writer in name for writer in ("o_proj", "down_proj", "w2")):
            parameter.transpose(0, -2 if parameter.dim() == 3 else 0)[:count] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            parameter[:count] = 1
    for index, block in enumerate(sparse_blocks(model)):
        block.gate.weight.copy_(torch.eye(count, embeddings.shape[1]).roll(index, 0))


def small_model(device, model_type="llama", dtype=None, group_size=32, skip=(), scheme=None, **settings):
    """A transformers model with 4-bit layers, heads that the GPU's attention takes, and no stop token."""
    model = mixture_model(model_type, **{"attn_implementation": "eager", **settings})
    if model_type in MIXTURES:
        separate_the_routing(model)
        if "experts" not in skip:
            quantize_experts(model, group_size)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and not name.endswith(("lm_head", "gate", *skip)):
            layer = with_transform(module, name, INPUT_BITS[scheme]) if scheme else to_nearest(module, group_size)
            replace(model, name, layer)
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    for parameter in model.parameters():  # not `to`, which would round the rotary frequencies
        parameter.data = parameter.data.to(dtype)
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False).to(device).eval()


def runner_of(mirrored):
    """The runner that holds the engine's cache, or None if no call has run on it."""
    return mirrored._engine and mirrored._engine.runner


def engine_of(model, draft=None, **options):
    return Engine(Snapshot(model).weights, EngineOptions(**options), draft and Snapshot(draft).weights)


def run_all(engine, requests):
    """Each request's updates."""
    updates = [[] for _ in requests]
    with inference(engine.decoder.device):
        for id, request in enumerate(requests):
            engine.add(id, request)
        while engine.sequences:
            for update in engine.step():
                updates[update.id].append(update)
    return updates


def answers_of(engine, requests):
    return [[token for update in updates for token in update.tokens] for updates in run_all(engine, requests)]


def watch_steps(monkeypatch):
    """A list that gains each step's runner and pieces."""
    steps, initialize = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda self, *given: steps.append(given) or initialize(self, *given))
    return steps


def shrink_cache(monkeypatch):
    """Has a cache of no fixed size start with what it must, and so grow with each page."""
    for name in ("MIN_PAGES", "KEPT_PAGES", "FIRST_HEADROOM"):
        monkeypatch.setattr(generation, name, 1)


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
