"""Stored tensors that belong to a model although transformers doesn't build them, such as multi-token prediction heads.

Other programs run them, so they are carried into every checkpoint as they are. So are scales for a rounded cache, and
the biases of zeros that early GPTQ tools gave every layer, while the format stays. Any other unused tensor is a fault.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from transformers import PreTrainedModel

from awq.checkpoint.files import sections
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.tensors import StoredTensor
from awq.formats.gptq_layers import GptqLayers

_HEAD = re.compile(r"(^|\.)(mtp|nextn)[^.]*\.")
_LAYER = re.compile(r"(.*\blayers\.(\d{1,9})\.)(.*)")
_HEAD_PARTS = ("eh_proj.", "enorm.", "hnorm.")  # by which a layer past the last shows that it predicts further tokens
_HEAD_COUNT = re.compile(r"num_\w*(nextn|mtp)\w*|mtp_num_\w*layers")
_CACHE_SCALE = re.compile(r"\.(([qkv]|kv)_|[kv]_proj\.output_)(scale|zero_point)$")


def carried(checkpoint: Checkpoint, model: PreTrainedModel, unused: Collection[tuple[str, str]]) -> Iterator[str]:
    """The disk names of the `unused` tensors to carry. Each is given by its name in the model and on disk."""
    patterns = [_HEAD, *map(re.compile, model._keys_to_ignore_on_load_unexpected or ())]
    config = checkpoint.quant_config()
    patterns += [_CACHE_SCALE] if config else []
    is_gptq = config is not None and isinstance(config.format, GptqLayers)
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None) or 0
    announced = range(depth, depth + _announced_heads(checkpoint))
    layers = filter(None, (_LAYER.fullmatch(name) for _, name in unused))
    further = (layer for layer in layers if int(layer[2]) >= depth)
    heads = tuple({layer[1] for layer in further if int(layer[2]) in announced or layer[3].startswith(_HEAD_PARTS)})
    for names in unused:
        is_known = names[1].startswith(heads) or any(pattern.search(name) for pattern in patterns for name in names)
        if is_known or (is_gptq and is_idle_bias(names[1], checkpoint.tensors())):
            yield names[1]


def is_cache_scale(key: str) -> bool:
    return _CACHE_SCALE.search(key) is not None


def is_idle_bias(key: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether a tensor that the model doesn't use is a quantized layer's bias, and adds nothing."""
    layer, _, part = key.rpartition(".")
    return part == "bias" and f"{layer}.{GptqLayers.codes}" in tensors and not tensors[key].read().any()


def _announced_heads(checkpoint: Checkpoint) -> int:
    settings = (setting for section in sections(checkpoint.config) for setting in section.items())
    return max((count for key, count in settings if type(count) is int and _HEAD_COUNT.fullmatch(key)), default=0)
