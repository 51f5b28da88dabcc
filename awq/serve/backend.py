"""Loading the model for a server, on the engine or else on transformers' loop."""

import math
from typing import Any

import torch

from awq.checkpoint.reader import Checkpoint
from awq.engine.generation import Engine, EngineOptions, inference
from awq.engine.mirror.checks import UnsupportedError
from awq.engine.mirror.generate import needs_engine, read_model
from awq.engine.model import Decoder
from awq.engine.runner import CHUNK_TOKENS
from awq.engine.speculate import MAX_DRAFT
from awq.engine.weights import ModelWeights
from awq.errors import AWQError, CheckpointError, InputError, is_out_of_memory
from awq.hf.context import context_length
from awq.hf.text.tokens import vocabulary_size
from awq.ops.kv_cache import PAGE_SLOTS
from awq.runnable import Runnable, load_runnable
from awq.serve.errors import ApiError
from awq.serve.loop import LoopEngine
from awq.serve.prepare import SAMPLING
from awq.serve.protocol import Body, check_fields
from awq.serve.settings import ModelFacts, ModelSettings
from awq.support.memory import free_memory, host_memory
from awq.support.messages import get_logger

logger = get_logger(__name__)

UNSTATED_CONTEXT = 32768  # for a model that sets no limit
GPU_SHARE, LEAST_GPU_SHARE, CPU_SHARE = 0.9, 0.4, 0.25  # of the free memory, for the cache
MAX_CPU_CACHE_BYTES = 8 << 30
LARGE_CHUNK_TOKENS, LARGE_CARD_BYTES = 8192, 48 << 30  # with that much free, a crowd's prompts get through sooner


class Backend:
    """A served model, and its engine."""

    def __init__(self, source: Checkpoint, tokenizer: Any, settings: ModelSettings) -> None:
        names = {
            name: f"adapter_{index}" for index, name in enumerate(settings.adapters)
        }  # peft takes no dot in a name
        folders = {names[name]: folder for name, folder in settings.adapters.items()}
        runnable = load_runnable(source, tokenizer, folders, settings.draft)
        model, sampling = runnable.model, _default_sampling(runnable.model, settings.path)
        self.device: torch.device = model.device
        self.engine: Engine | LoopEngine
        with inference(self.device):
            try:
                self.engine = _engine(runnable, settings)
            except UnsupportedError as reason:
                if settings.kv_bits:
                    raise needs_engine(reason) from None
                if settings.draft or settings.cache_tokens:
                    raise InputError(
                        f"--draft and --cache-tokens need awq's engine, but {reason}. Leave them out."
                    ) from None
                logger.warning("Requests run one at a time, in transformers' slower loop: %s.", reason)
                self.engine = LoopEngine(model, context_length(model.config) or UNSTATED_CONTEXT)
        adapters = {settings.name: runnable.own_adapter, **names}
        self.facts = ModelFacts(self.engine.context, vocabulary_size(model), runnable.stop_tokens, sampling, adapters)


def _default_sampling(model: Any, path: str) -> dict[str, float]:
    stated = {name: value for name, value in model.generation_config.to_diff_dict().items() if name in SAMPLING}
    try:
        return check_fields(Body, stated).model_dump(include=set(stated), exclude_none=True)
    except ApiError as error:
        raise CheckpointError(f"In the generation_config.json of {path}, {error} Correct it.") from None


def _engine(runnable: Runnable, settings: ModelSettings) -> Engine:
    weights = read_model(runnable.model, settings.kv_bits).weights
    draft = runnable.draft and read_model(runnable.draft, None).weights
    # Past its last span, a dynamic scaling changes with each token.
    context = min(weights.architecture.context, weights.rotary.spans[-1])
    tokens = settings.cache_tokens or min(
        _affordable_tokens(weights, draft, settings), settings.max_sequences * (context + PAGE_SLOTS)
    )
    max_draft = MAX_DRAFT if settings.max_draft is None else settings.max_draft
    is_large = weights.device.type == "cuda" and free_memory(weights.device) >= LARGE_CARD_BYTES
    try:
        engine = Engine(weights, EngineOptions(settings.kv_bits, tokens, settings.max_sequences, max_draft), draft)
        engine.context = min(engine.context, context)
        if is_large:
            engine.scheduler.chunk_tokens = LARGE_CHUNK_TOKENS
        engine.warm_up()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        fixes = "Lower --cache-tokens or --max-sequences, or use --kv-bits 8."
        raise AWQError(
            f"A cache of {tokens} tokens doesn't fit on {weights.device} beside the model. {fixes}"
        ) from None
    logger.info("The cache holds %d tokens, and a text may have %d.", engine.runner.cache.slots, engine.context)
    return engine


def _affordable_tokens(weights: ModelWeights, draft: ModelWeights | None, settings: ModelSettings) -> int:
    token_bytes = Decoder(weights).layout(settings.kv_bits).bytes_per_slot
    token_bytes += Decoder(draft).layout(None).bytes_per_slot if draft else 0
    free, sizes = free_memory(weights.device), weights.architecture
    if weights.device.type == "cuda":
        # A step's activations, and its logits as the sampler and the logprobs hold them.
        step_bytes = 64 * CHUNK_TOKENS["cuda"] * sizes.hidden_size + 12 * settings.max_sequences * sizes.vocabulary
        budget = max(GPU_SHARE * free - step_bytes, LEAST_GPU_SHARE * free)
    else:
        budget = min(CPU_SHARE * min(free, host_memory()), MAX_CPU_CACHE_BYTES)
    return max(math.floor(budget / token_bytes), PAGE_SLOTS)
