"""What a caller asks the engine for, and what comes back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class SamplingParams:
    """The defaults are greedy. `awq.ops.sampling.rows.SamplingRow` has the order of the steps."""

    temperature: float = 0.0
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0


@dataclass(frozen=True)
class Request:
    """One prompt, to be continued once. It ends with the model's context at the latest."""

    prompt: list[int]
    max_new_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    min_new_tokens: int = 0  # before which no stop token can be chosen
    logprobs: int | None = None  # each token comes with its own, and with those of so many of the likeliest
    scores_prompt: bool = False  # the prompt's tokens get them too
    adapter: str | None = None


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any penalty, mask or filter."""

    own: float
    likeliest: list[tuple[int, float]]  # tokens and theirs, the best first


Finish = Literal["stop", "length", "error"]


class Update(NamedTuple):
    """What a step has added to one request's answer. A stop token is the last of the tokens."""

    id: int
    tokens: list[int]
    finish: Finish | None = None
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None  # in the first update, from the prompt's second token on
    reused: int = 0  # of the prompt's tokens, those that were found in the cache
    error: str = ""


class Load(NamedTuple):
    """How busy an engine is, and its counts since it was made."""

    running: int
    waiting: int
    cache_use: float = 0.0  # from 0 to 1
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0
