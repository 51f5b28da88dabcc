"""The matmuls of one decoder block, with q/k/v and gate/up each as one."""

from pathlib import Path

from awq.checkpoint.files import read_json
from awq.errors import InputError

Shapes = tuple[tuple[int, int], ...]  # (inputs, outputs)

PRESETS = {  # as the arguments of _of_block
    "llama-3-8b": (4096, 14336, 32, 8, 128),
    "llama-3-70b": (8192, 28672, 64, 8, 128),
    "qwen2.5-0.5b": (896, 4864, 14, 2, 64),
    "qwen2.5-7b": (3584, 18944, 28, 4, 128),
}


def of_model(model: str) -> Shapes:
    """`model` is a preset's name, a config.json or its folder."""
    if model.lower() in PRESETS:
        return _of_block(*PRESETS[model.lower()])
    path = Path(model).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} doesn't exist. Give a config.json, its folder, or one of {', '.join(PRESETS)}.")
    config = read_json(path)
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config

    def size(field: str, default: int | None = None) -> int:
        value = config.get(field) or default
        if type(value) is not int or value < 1:
            raise InputError(f"{path} has no usable {field}. Give the matmuls with --shape instead.")
        return value

    hidden, intermediate, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
    return _of_block(hidden, intermediate, heads, size("num_key_value_heads", heads), size("head_dim", hidden // heads))


def _of_block(hidden: int, intermediate: int, heads: int, key_value_heads: int, head_size: int) -> Shapes:
    qkv = (heads + 2 * key_value_heads) * head_size
    return (hidden, qkv), (heads * head_size, hidden), (hidden, 2 * intermediate), (intermediate, hidden)
