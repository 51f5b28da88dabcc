"""How far a quantized model's predictions are from the original's."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus, Data
from awq.engine.generation import check_kv_bits
from awq.engine.mirror.generate import MirroredEngine
from awq.errors import InputError
from awq.gguf.reader import GgufWeights, gguf_files
from awq.hf.adapter import attach_adapter
from awq.hf.devices import DeviceLike, resolve_device
from awq.hf.load import load_model
from awq.hf.skeleton import parse_config
from awq.hf.tasks import require_generation
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.text.tokens import Encoder, check_vocabulary, cut, fit_length, vocabulary_size
from awq.quant.choices import is_gguf
from awq.quant.metrics import Evaluation, Prediction, compare
from awq.quantize.run.source import InMemory
from awq.support.messages import get_logger
from awq.support.progress import progress

__all__ = ["Evaluated", "Evaluation", "evaluate", "evaluate_all"]

logger = get_logger(__name__)

Predictor = Callable[[Tensor], Tensor]  # from tokens [T] to logits [T, vocabulary]


class Evaluated(NamedTuple):
    model: str  # as it was given
    weight_bytes: int  # of its files
    evaluation: Evaluation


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
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Compare two checkpoints on the first `samples * seq_len` tokens of `data`, with no special tokens added.

    `model` may also be a GGUF file. `data` is anything that calibration takes.
    Both models run in float32 on a CPU, and in 16 bits on a GPU.
    With `kv_bits`, `model` runs on the engine, and every position reads the quantized cache.
    `revision` is the reference's.
    """
    options: dict[str, Any] = {"device": device, "split": split, "text_column": text_column, "kv_bits": kv_bits}
    options |= {"revision": revision, "trust_remote_code": trust_remote_code}
    return evaluate_all([model], reference, data, samples=samples, seq_len=seq_len, **options)[0].evaluation


def evaluate_all(
    models: Sequence[str | Path],
    reference: str | Path,
    data: Data,
    *,
    samples: int = 16,
    seq_len: int = 1024,
    device: DeviceLike = None,
    split: str | None = None,
    text_column: str | None = None,
    kv_bits: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> list[Evaluated]:
    """`evaluate` for several models on the same tokens. One of them at a time is in memory beside the reference."""
    if isinstance(models, str | Path) or not models:
        raise InputError(f"`models` is a list of folders or hub ids, not {models!r}.")
    check_kv_bits(kv_bits)
    device = resolve_device(device)
    corpus = Corpus(data, split, text_column)
    candidates = [_opened(model, trust_remote_code) for model in models]
    source = Checkpoint(reference, revision=revision, trust_remote_code=trust_remote_code)
    if source.is_quantized and not all(isinstance(each, Checkpoint) for each in candidates):
        raise InputError(
            f"A GGUF file is scored against its original, and {reference} is quantized. Give the original."
        )
    for checkpoint in (each for each in (*candidates, source) if isinstance(each, Checkpoint)):
        seq_len = fit_length(parse_config(checkpoint), samples, seq_len)
    ids = Encoder(cache(lambda: load_tokenizer(source))).first_tokens(corpus, samples * seq_len)
    original = _load(source, device)
    check_vocabulary(original, ids)
    if len(ids) < samples * seq_len:
        logger.warning("%s has only %d of the %d tokens asked for.", corpus.name, len(ids), samples * seq_len)
    rows = [torch.tensor(row, device=device) for row in cut(ids, seq_len) if len(row) > 1]

    def score(candidate: nn.Module) -> Evaluation:
        with torch.no_grad():
            return compare(_predictions(_predictor(candidate, kv_bits), _predictor(original, None), rows))

    def measure(checkpoint: Checkpoint | str) -> Evaluated:
        if isinstance(checkpoint, str):
            weights = GgufWeights(checkpoint, original, InMemory(original).load)
            return Evaluated(checkpoint, weights.weight_bytes, score(weights.load("", device)))
        candidate = _load(checkpoint, device)
        sizes = [vocabulary_size(each) for each in (candidate, original)]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"{checkpoint.name} has a vocabulary of {sizes[0]} tokens and {reference} has {sizes[1]}. "
                "Give the model that it was quantized from as the reference."
            )
        if source.is_quantized and not checkpoint.is_quantized:
            logger.warning("The reference is quantized and the model isn't. Are they the wrong way round?")
        return Evaluated(checkpoint.name, checkpoint.weight_bytes, score(candidate))

    return list(map(measure, candidates))


def _opened(model: str | Path, trust_remote_code: bool) -> Checkpoint | str:
    """A checkpoint, or the path of a GGUF file that is there."""
    if not is_gguf(model) or Path(model).expanduser().is_dir():
        return Checkpoint(model, trust_remote_code=trust_remote_code)
    gguf_files(model)
    return str(model)


def _load(checkpoint: Checkpoint, device: torch.device) -> PreTrainedModel:
    model = load_model(checkpoint, device, "fastest")
    require_generation(model, checkpoint.name, "evaluating")
    attach_adapter(model, checkpoint)
    return model


def _predictor(model: nn.Module, kv_bits: int | None) -> Predictor:
    if kv_bits is None:
        return lambda row: model(input_ids=row[None], use_cache=False).logits[0]
    engine = MirroredEngine(model, kv_bits=kv_bits)
    return lambda row: engine.logits(row.tolist())


def _predictions(model: Predictor, reference: Predictor, rows: list[Tensor]) -> Iterator[list[Prediction]]:
    with progress("Evaluating", len(rows), "sample") as bar:
        for row in rows:
            yield [(model(row)[:-1], reference(row)[:-1], row[1:])]
            bar.update()
