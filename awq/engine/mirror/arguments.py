"""The arguments of transformers' `generate`, read as it reads them. What the engine can't honour is refused by name."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, MaxTimeCriteria, StopStringCriteria

from awq.engine.mirror.checks import UnsupportedError
from awq.engine.mirror.lora import unwrapped
from awq.engine.request import Request, SamplingParams
from awq.engine.speculate import MAX_DRAFT
from awq.errors import InputError
from awq.support.messages import listing

DEFAULT_NEW_TOKENS = 20
HANDLED = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_return_sequences", "prefill_chunk_size"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "pad_token_id", "eos_token_id"),
    *("stop_strings", "max_time", "prompt_lookup_num_tokens", "sequence_bias", "suppress_tokens"),
}
WITHOUT_EFFECT = {  # on the tokens, when there is a prompt and one beam
    *("use_cache", "disable_compile", "renormalize_logits", "length_penalty", "early_stopping"),
    *("bos_token_id", "decoder_start_token_id", "transformers_version"),
}
IMAGE_MARKS = {"token_type_ids", "mm_token_type_ids"}  # a processor gives these for a plain text too, as zeros


@dataclass(frozen=True)
class GenerateCall:
    """A call of `generate`: the engine's requests, and how transformers would stop, pad and stream its output."""

    requests: list[Request]  # one for each row, with no seed or adapter yet
    input_ids: Tensor  # [B, width], as given, with each row as often as it is to be continued
    adapter_names: list[str] | None  # for each row, as peft takes them
    assistant: Any
    max_draft: int
    chunk_tokens: int | None
    stopping_criteria: list[Callable[..., Any]]
    pad_token: int | None  # follows a sequence's end; without one, the sequence goes on until all have ended
    filler: int  # follows a sequence that has filled the context, and so can't go on
    streamer: Any

    @property
    def longest(self) -> int:
        return max(len(request.prompt) for request in self.requests)


def read_call(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> GenerateCall:
    kwargs = dict(kwargs)
    if len(args) > 2 or any(name in kwargs for name in ("inputs", "generation_config")[: len(args)]):
        raise UnsupportedError("the engine takes only the prompt and the generation config by position")
    kwargs.update(zip(("inputs", "generation_config"), args, strict=False))
    inputs = [ids for ids in (kwargs.pop("inputs", None), kwargs.pop("input_ids", None)) if ids is not None]
    given, mask, streamer = (kwargs.pop(name, None) for name in ("generation_config", "attention_mask", "streamer"))
    tokenizer, criteria = kwargs.pop("tokenizer", None), kwargs.pop("stopping_criteria", None)
    assistant, names = kwargs.pop("assistant_model", None), kwargs.pop("adapter_names", None)

    config, others = model._prepare_generation_config(given, **kwargs)
    unhandled = {name for name, value in others.items() if not (_is_unset(value) or _marks_nothing(model, name, value))}
    unhandled |= _unhandled_settings(config)
    if unhandled:
        raise UnsupportedError(f"the engine doesn't handle {listing(sorted(unhandled))}")
    if len(inputs) != 1:
        raise UnsupportedError("the engine needs the prompt, once, as token ids")

    stop_tokens = _token_list(config.eos_token_id)
    pad_token = next(iter(_token_list(config.pad_token_id) or stop_tokens), None)
    input_ids = inputs[0]
    prompts = _prompts(input_ids, mask, None if pad_token in stop_tokens else pad_token)
    width = input_ids.shape[1]
    if names is not None and len(names) != len(prompts):
        raise InputError(f"adapter_names has {len(names)} names for {len(prompts)} prompts. Give one for each.")
    if (copies := _integer(config, "num_return_sequences", 1) or 1) > 1:
        input_ids, prompts = input_ids.repeat_interleave(copies, 0), [row for row in prompts for _ in range(copies)]
        names = names and [name for name in names for _ in range(copies)]

    most, least = _integer(config, "max_new_tokens", 1), _integer(config, "min_new_tokens", 0)
    if most is None:
        unset = getattr(GenerationConfig(), "max_length", None)  # transformers 4 can't tell its default from a choice
        is_default = kwargs.get("max_length") is None and all(
            getattr(source, "max_length", unset) in (None, unset) for source in (given, model.generation_config)
        )
        most = DEFAULT_NEW_TOKENS if is_default else (_integer(config, "max_length", 1) or 0) - width
        if most < 1:
            raise InputError(f"The prompt has {width} tokens, and max_length is {most + width}. Set max_new_tokens.")
    if least is None:
        least = max(0, (_integer(config, "min_length", 0) or 0) - width)
    criteria = [*(criteria or ()), *_stopping_criteria(config, tokenizer)]
    sampling, max_draft = _sampling(config), _integer(config, "prompt_lookup_num_tokens", 0)
    return GenerateCall(
        requests=[Request(prompt, most, sampling, frozenset(stop_tokens), least) for prompt in prompts],
        input_ids=input_ids,
        adapter_names=names,
        assistant=assistant,
        max_draft=MAX_DRAFT if max_draft is None else min(max_draft, MAX_DRAFT),
        chunk_tokens=_integer(config, "prefill_chunk_size", 1),
        stopping_criteria=criteria,
        pad_token=pad_token if stop_tokens else None,
        filler=pad_token or 0,
        streamer=streamer,
    )


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, list) and not value)


def _marks_nothing(model: Any, name: str, value: Any) -> bool:
    is_taken = name in IMAGE_MARKS and name in inspect.signature(unwrapped(model).forward).parameters
    return is_taken and isinstance(value, Tensor) and not value.any()


def _unhandled_settings(config: GenerationConfig) -> set[str]:
    """The settings in use that transformers knows and we don't, so that a later release's can't be ignored."""
    settings = {name: getattr(config, name, None) for name in _defaults().keys() - HANDLED - WITHOUT_EFFECT}
    if settings.get("cache_implementation") in ("dynamic", "hybrid"):
        del settings["cache_implementation"]
    return {name for name, value in settings.items() if not _is_unset(value) and value != _defaults()[name]}


@functools.cache
def _defaults() -> dict[str, Any]:
    values = {**vars(GenerationConfig()), **getattr(GenerationConfig, "_get_default_generation_params", dict)()}
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _token_list(tokens: Any) -> list[int]:
    if tokens is None:
        return []
    try:
        return torch.as_tensor(tokens, dtype=torch.int64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        raise _bad_setting("A stop or padding token", "an id or a list of ids", tokens) from None


def _stopping_criteria(config: Any, tokenizer: Any) -> Iterator[Callable[..., Any]]:
    if config.max_time is not None:
        yield MaxTimeCriteria(config.max_time)
    if config.stop_strings is not None:
        if tokenizer is None:
            raise InputError("stop_strings need the model's tokenizer. Pass it to generate as `tokenizer`.")
        yield StopStringCriteria(tokenizer, config.stop_strings)


def _prompts(input_ids: Any, mask: Any, pad_token: int | None) -> list[list[int]]:
    """The rows without their padding, which `pad_token` marks if there is no mask."""
    is_ids = isinstance(input_ids, Tensor) and input_ids.dtype in (torch.int32, torch.int64)
    if not is_ids or input_ids.dim() != 2 or input_ids.numel() == 0:
        found = f"{input_ids.dtype} {list(input_ids.shape)}" if isinstance(input_ids, Tensor) else type(input_ids)
        raise InputError(f"The prompt must be a tensor of token ids [prompts, tokens], not {found}.")
    ids = input_ids.cpu()
    if mask is None:
        mask = torch.ones_like(ids) if pad_token is None else ids != pad_token
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise InputError(f"The attention mask must be a tensor of the prompt's shape, {list(ids.shape)}.")
    visible = mask.cpu() != 0
    if (visible[:, :-1] & ~visible[:, 1:]).any() or not visible[:, -1].all():
        raise UnsupportedError("a prompt has padding that isn't before its text (pass an attention mask, and pad left)")
    return [row[-length:] for row, length in zip(ids.tolist(), visible.sum(1).tolist(), strict=True)]


def _logit_bias(config: Any) -> dict[int, float]:
    pairs = config.sequence_bias or ()
    try:
        biases = [
            (_token_list(ids), float(bias)) for ids, bias in (pairs.items() if isinstance(pairs, dict) else pairs)
        ]
    except (TypeError, ValueError):
        raise _bad_setting("sequence_bias", "pairs of token ids and a number", pairs) from None
    if any(len(ids) != 1 for ids, _ in biases):
        raise UnsupportedError("the engine takes a sequence_bias only on single tokens")
    return {ids[0]: bias for ids, bias in biases} | dict.fromkeys(_token_list(config.suppress_tokens), -math.inf)


def _sampling(config: Any) -> SamplingParams:
    penalty = _number(config, "repetition_penalty", 1.0, "above 0", lambda value: 0 < value < math.inf)
    biases = _logit_bias(config)
    if config.sequence_bias and penalty != 1:  # transformers would penalize the bias too
        raise UnsupportedError("the engine adds a sequence_bias after the repetition_penalty")
    if not config.do_sample:
        return SamplingParams(repetition_penalty=penalty, logit_bias=biases)
    above_zero = "above 0 (for greedy decoding, set do_sample=False)"
    return SamplingParams(
        temperature=_number(config, "temperature", 1.0, above_zero, lambda value: 0 < value < math.inf),
        top_k=_integer(config, "top_k", 0) or 0,
        top_p=_number(config, "top_p", 1.0, "from 0 to 1", lambda value: 0 <= value <= 1),
        min_p=_number(config, "min_p", 0.0, "from 0 to 1", lambda value: 0 <= value <= 1),
        repetition_penalty=penalty,
        logit_bias=biases,
    )


def _number(config: Any, name: str, default: float, rule: str, is_allowed: Callable[[float], bool]) -> float:
    if (value := getattr(config, name, None)) is None:
        return default
    if not isinstance(value, Real) or not is_allowed(float(value)):
        raise _bad_setting(name, f"a number {rule}", value)
    return float(value)


def _integer(config: Any, name: str, minimum: int) -> int | None:
    if (value := getattr(config, name, None)) is None:
        return None
    if not isinstance(value, Real) or not float(value).is_integer() or value < minimum:
        raise _bad_setting(name, f"a whole number of at least {minimum}", value)
    return int(float(value))


def _bad_setting(name: str, rule: str, value: Any) -> InputError:
    return InputError(f"{name} must be {rule}, not {value!r}. Check the call and the model's generation_config.json.")
