"""How far a quantized model's predictions are from the original's."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus, Data
from awq.engine.generation import check_kv_bits
from awq.engine.mirror.generate import MirroredEngine
from awq.errors import InputError
from awq.hf.adapter import attach_adapter
from awq.hf.devices import DeviceLike, resolve_device
from awq.hf.load import load_model
from awq.hf.skeleton import parse_config
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.text.tokens import Encoder, check_vocabulary, cut, fit_length, vocabulary_size
from awq.quant.metrics import Evaluation, compare
from awq.support.messages import get_logger
from awq.support.progress import progress

__all__ = ["Evaluation", "evaluate"]

logger = get_logger(__name__)

Predictor = Callable[[Tensor], Tensor]  # from tokens [T] to logits [T, vocabulary]


def evaluate(
    model: str | Path,
    reference: str | Path,
    data: Data,
    *,
    samples: int = 16,
    seq_len: int = 1024,
    device: DeviceLike = None,
    split: str | None = None,
    text_column: str | None = None,
    kv_bits: int | None = None,
) -> Evaluation:
    """Compare two checkpoints on the first `samples * seq_len` tokens of `data`, with no special tokens added.

    `data` is anything that calibration takes. Both models run in float32 on a CPU, and in 16 bits on a GPU.
    With `kv_bits`, `model` runs on the engine, and every position reads the quantized cache.
    """
    check_kv_bits(kv_bits)
    device = resolve_device(device)
    corpus = Corpus(data, split, text_column)
    checkpoints = Checkpoint(model), Checkpoint(reference)
    for checkpoint in checkpoints:
        seq_len = fit_length(parse_config(checkpoint), samples, seq_len)
    ids = Encoder(cache(lambda: load_tokenizer(checkpoints[1]))).first_tokens(corpus, samples * seq_len)
    candidate, original = (load_model(checkpoint, device, "fastest") for checkpoint in checkpoints)
    for each, checkpoint in zip((candidate, original), checkpoints, strict=True):
        attach_adapter(each, checkpoint)
    sizes = [vocabulary_size(each) for each in (candidate, original)]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"{model} has a vocabulary of {sizes[0]} tokens and {reference} has {sizes[1]}. "
            "Give the model that it was quantized from as the reference."
        )
    check_vocabulary(original, ids)
    if checkpoints[1].is_quantized and not checkpoints[0].is_quantized:
        logger.warning("The reference is quantized and the model isn't. Are they the wrong way round?")
    if len(ids) < samples * seq_len:
        logger.warning("%s has only %d of the %d tokens asked for.", corpus.name, len(ids), samples * seq_len)
    rows = [torch.tensor(row, device=device) for row in cut(ids, seq_len) if len(row) > 1]
    with torch.no_grad():
        return compare(_predictions(_predictor(candidate, kv_bits), _predictor(original, None), rows))


def _predictor(model: nn.Module, kv_bits: int | None) -> Predictor:
    if kv_bits is None:
        return lambda row: model(input_ids=row[None], use_cache=False).logits[0]
    engine = MirroredEngine(model, kv_bits=kv_bits)
    return lambda row: engine.logits(row.tolist())


def _predictions(model: Predictor, reference: Predictor, rows: list[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    with progress("Evaluating", len(rows), "sample") as bar:
        for row in rows:
            yield model(row)[:-1], reference(row)[:-1], row[1:]
            bar.update()
