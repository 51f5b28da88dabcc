"""The sizes of well-known models, for benchmarks on random weights. This module imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from awq.checkpoint.files import CONFIG, read_json, sections
from awq.errors import InputError

Shapes = tuple[tuple[int, int], ...]  # (inputs, outputs)

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
FIRST_WORD = len(SPECIAL_TOKENS)
GRID_BITS = 32 / 128  # for each weight: its share of a scale and a zero point


class ExpertShape(NamedTuple):
    total: int
    top_k: int
    intermediate: int


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False  # whether the head is the embedding
    experts: ExpertShape | None = None

    def matmuls(self) -> Shapes:
        return _of_block(self.hidden, self.intermediate, self.heads, self.key_heads, self.head_size)

    def step_bytes(self, batch: int, keys: int, head_bits: int) -> float:
        """What a decode step reads, at 4 bits in groups of 128, if tokens choose experts at random."""
        qkv, out, gate_up, down = (inputs * outputs for inputs, outputs in self.matmuls())
        mlp: float = gate_up + down
        if self.experts:
            total, top_k, intermediate = self.experts
            mlp = total * (1 - (1 - top_k / total) ** batch) * 3 * self.hidden * intermediate
        cache_bits = 2 * batch * keys * self.key_heads * self.head_size * 16
        head = self.vocabulary * self.hidden * (16 if head_bits == 16 else head_bits + GRID_BITS)
        return (self.layers * ((qkv + out + mlp) * (4 + GRID_BITS) + cache_bits) + head) / 8

    def words(self) -> list[str]:
        """A vocabulary, for a server that needs one."""
        return [*SPECIAL_TOKENS, *(f"w{token}" for token in range(FIRST_WORD, self.vocabulary))]

    def config(self) -> dict[str, Any]:
        """The settings of a config.json."""
        config: dict[str, Any] = {
            "model_type": self.model_type,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
        }
        if self.experts is None:
            return config
        config["num_experts_per_tok"], total = self.experts.top_k, self.experts.total
        if self.model_type == "mixtral":
            return config | {"num_local_experts": total}
        return config | {
            "num_experts": total,
            "moe_intermediate_size": self.experts.intermediate,
            "norm_topk_prob": True,
        }


MODELS = {
    "tiny": ModelShape("llama", 2, 256, 512, 2, 1, 128, 512),
    "smollm2-135m": ModelShape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "llama-3.2-1b": ModelShape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-3-8b": ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "llama-3-70b": ModelShape("llama", 80, 8192, 28672, 64, 8, 128, 128256),
    "qwen2.5-0.5b": ModelShape("qwen2", 24, 896, 4864, 14, 2, 64, 151936, tied=True),
    "qwen2.5-7b": ModelShape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064),
    "qwen2.5-14b": ModelShape("qwen2", 48, 5120, 13824, 40, 8, 128, 152064),
    "mixtral-8x7b": ModelShape("mixtral", 32, 4096, 14336, 32, 8, 128, 32000, experts=ExpertShape(8, 2, 14336)),
    "qwen3-30b-a3b": ModelShape("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, experts=ExpertShape(128, 8, 768)),
}
DEFAULT = "llama-3-8b"


def of_model(model: str) -> Shapes:
    """The matmuls of one block of a model, given by its name in `MODELS`, its config.json or its folder."""
    if model.lower() in MODELS:
        return MODELS[model.lower()].matmuls()
    path = Path(model).expanduser()
    path = path / CONFIG if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} doesn't exist. Give a config.json, its folder, or one of {', '.join(MODELS)}.")
    *_, config = sections(read_json(path))

    def size(field: str, default: int | None = None) -> int:
        value = config.get(field) or default
        if type(value) is not int or value < 1:
            raise InputError(f"{path} has no usable {field}. Give the matmuls with --shape instead.")
        return value

    hidden, intermediate, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
    return _of_block(hidden, intermediate, heads, size("num_key_value_heads", heads), size("head_dim", hidden // heads))


def _of_block(hidden: int, intermediate: int, heads: int, key_value_heads: int, head_size: int) -> Shapes:
    """q, k and v are one matmul, and so are gate and up."""
    qkv = (heads + 2 * key_value_heads) * head_size
    return (hidden, qkv), (heads * head_size, hidden), (hidden, 2 * intermediate), (intermediate, hidden)
