"""What a server is started with, what it finds out about its model, and its limits."""

from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 30  # in which a body must have arrived
MAX_NESTING = 64
MAX_KEYS = 4096  # of one object
MAX_GRAMMAR_BYTES = 128 << 10  # with its schemas
MAX_CHARACTERS_A_TOKEN = 32  # a prompt with more for each token of the context is refused before it is tokenized
MAX_CHOICES = 128  # of one request: its prompts times `n`
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20
DRAIN_SECONDS = 120  # for which running requests may go on after SIGTERM


@dataclass(frozen=True)
class ModelSettings:
    path: str
    name: str  # by which requests ask for it
    adapters: dict[str, str]  # folders, by such names
    draft: str | None
    max_draft: int | None  # tokens; None for the engine's own limit
    kv_bits: int | None
    cache_tokens: int | None  # None for what memory allows
    max_sequences: int
    opening: dict[str, Any] = field(default_factory=dict)  # `Checkpoint`'s options


@dataclass(frozen=True)
class HttpSettings:
    host: str
    port: int
    api_key: str | None
    allowed_hosts: tuple[str, ...]
    allowed_origins: tuple[str, ...]
    max_queue: int  # answers beyond those that the engine runs at once


@dataclass(frozen=True)
class ModelFacts:
    context: int  # tokens
    vocabulary: int
    stop_tokens: frozenset[int]
    sampling: dict[str, float]  # the defaults of its generation config
    adapters: dict[str, str | None]  # the engine's name for the adapter of each name that is served
