"""Loading: fill a skeleton from a checkpoint, one tensor at a time, and account for every tensor on both sides."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from awq.config import QuantConfig
from awq.errors import CheckpointError, InputError
from awq.formats import gemm
from awq.messages import listing, summary
from awq.models.checkpoint import CONFIG, VOCABULARY_FILES, Checkpoint
from awq.models.devices import FLOAT_TYPES, running_dtype
from awq.models.skeleton import build_skeleton, parse_config
from awq.models.tree import replace
from awq.modules.linear import QuantLinear

# Constants that older transformers releases stored, and newer ones compute.
STALE_BUFFERS = (r"\.rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")


class ScaledActivation(nn.Module):
    """An activation whose output is divided per channel, where AutoAWQ folded scales that no weight could take."""

    def __init__(self, act: nn.Module, channels: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act = act
        self.scales = nn.Parameter(torch.empty(channels, dtype=dtype, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | Literal["stored", "fastest"]
) -> PreTrainedModel:
    """The model, dense or quantized, on `device`. It is frozen, so that a plain call keeps no activations."""
    quant_config = checkpoint.quant_config()
    tensors = checkpoint.tensors()
    if isinstance(dtype, str):
        stored = _stored_dtype(checkpoint, tensors)
        dtype = stored if dtype == "stored" else running_dtype(stored, device)
    model = build_skeleton(checkpoint, dtype)
    _fill(model, _Store(checkpoint.name, _with_base_prefix(model, tensors), device), quant_config)
    return model.eval()


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    # Without this check, transformers 5 makes up a tokenizer with an empty vocabulary.
    if not any((checkpoint.folder / name).is_file() for name in VOCABULARY_FILES):
        raise CheckpointError(f"{checkpoint.name} has no tokenizer. Copy the original model's tokenizer files into it.")
    config = parse_config(checkpoint)
    try:
        with TemporaryDirectory() as folder:
            checkpoint.copy_tokenizer(Path(folder))
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise CheckpointError(
            f"Can't load the tokenizer of {checkpoint.name}: {summary(error)}. Download its files again."
        ) from error


class _Store:
    """A checkpoint's tensors, each checked as it is taken."""

    def __init__(self, name: str, tensors: dict[str, Tensor], device: torch.device) -> None:
        self.name, self.tensors, self.device = name, tensors, device

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} {problem}. It is damaged or doesn't match its {CONFIG}; get a new copy.")

    def check_names(self, wanted: list[list[str]], harmless: list[str]) -> None:
        missing = [keys[0] for keys in wanted if not any(key in self.tensors for key in keys)]
        extra = self.tensors.keys() - {key for keys in wanted for key in keys}
        unused = sorted(key for key in extra if not any(re.search(pattern, key) for pattern in harmless))
        if missing and unused:
            raise CheckpointError(
                f"{self.name} lacks the tensor {listing(missing)}, and holds {listing(unused)} instead. Either its "
                f"{CONFIG} is another model's, or transformers renames this model's tensors, which awq doesn't follow."
            )
        if missing:
            raise self.error(f"lacks the tensor {listing(missing)}")
        if unused:
            raise self.error(f"holds the tensor {listing(unused)}, which the model doesn't use")

    def take(self, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The tensor on the device, as `dtype`."""
        tensor = self.tensors[key]
        if list(tensor.shape) != list(shape):
            raise self.error(f"has {key} in the shape {list(tensor.shape)}, where the model needs {list(shape)}")
        floating = dtype.is_floating_point
        if tensor.dtype not in (FLOAT_TYPES.values() if floating else [dtype]):
            raise self.error(f"has {key} as {tensor.dtype}, where the model needs {'floats' if floating else dtype}")
        tensor = tensor.detach().to(self.device).to(dtype)
        # NaN and infinity both show in the extremes, which take no memory to find.
        if floating and tensor.numel() and not torch.stack(torch.aminmax(tensor)).isfinite().all():
            if self.tensors[key].isfinite().all():
                raise CheckpointError(f"{key} of {self.name} overflows {dtype}. Load the model in a wider type.")
            raise self.error(f"has NaN or infinite values in {key}")
        return tensor


def _stored_dtype(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> torch.dtype:
    """The type of most unquantized weights. A config's own word on it is often missing or wrong."""
    sizes: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype in FLOAT_TYPES.values() and not name.endswith(".scales"):
            sizes[tensor.dtype] += tensor.numel()
    if not sizes:
        raise CheckpointError(f"{checkpoint.name} holds no 16-bit or 32-bit weights. Download the model again.")
    return sizes.most_common(1)[0][0]


def _fill(model: PreTrainedModel, store: _Store, config: QuantConfig | None) -> None:
    """Give a skeleton its weights. Which layers are quantized is decided by the tensors' names alone."""
    modules = dict(model.named_modules())
    quantized = {key: layer for key, layer in modules.items() if config and _is_packed_linear(key, layer, store)}
    if config is not None:
        if not quantized:
            raise store.error("has quantization settings, but no quantized layer")
        _add_scaled_activations(model, modules, store)

    aliases = defaultdict(list)  # tied weights are one tensor under several names, and any one name may be stored
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key.rpartition(".")[0] not in quantized:
            aliases[tensor].append(key)
    wanted = [*aliases.values(), *([key] for layer in quantized for key in _packed_names(layer, modules[layer]))]
    store.check_names(wanted, harmless=[*STALE_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())])

    for template, keys in aliases.items():
        _load_dense(model, template, keys, store)
    for key, layer in quantized.items():
        assert config is not None and isinstance(layer, nn.Linear)
        replace(model, key, _load_quantized(key, layer, config, store))
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        replace(model, key, buffer.to(store.device))


def _with_base_prefix(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some checkpoints were saved from the model's trunk, and lack its name before their own."""
    prefix = model.base_model_prefix + "."
    if model.base_model is model or any(key.startswith(prefix) for key in tensors):
        return tensors
    outside = model.state_dict().keys()
    return {key if key in outside else prefix + key: tensor for key, tensor in tensors.items()}


def _is_packed_linear(key: str, module: nn.Module, store: _Store) -> bool:
    return isinstance(module, nn.Linear) and any(f"{key}.{part}" in store.tensors for part in ("qweight", "qzeros"))


def _packed_names(key: str, layer: nn.Module) -> list[str]:
    return [f"{key}.{part}" for part in ("qweight", "qzeros", "scales", *([] if layer.bias is None else ["bias"]))]


def _add_scaled_activations(model: PreTrainedModel, modules: dict[str, nn.Module], store: _Store) -> None:
    for key, module in modules.items():
        if f"{key}.scales" in store.tensors and not list(module.parameters()):
            siblings = modules[key.rpartition(".")[0]].children()
            widths = [layer.in_features for layer in siblings if isinstance(layer, nn.Linear)]
            if widths:  # the activation feeds the last layer beside it
                replace(model, key, ScaledActivation(module, widths[-1], model.dtype))


def _load_dense(model: nn.Module, template: Tensor, keys: list[str], store: _Store) -> None:
    def load(key: str) -> Tensor:
        tensor = store.take(key, template.shape, template.dtype)
        return nn.Parameter(tensor, requires_grad=False) if isinstance(template, nn.Parameter) else tensor

    first = next(key for key in keys if key in store.tensors)
    shared = load(first)
    for key in keys:
        untied = key != first and key in store.tensors and not torch.equal(store.tensors[key], store.tensors[first])
        replace(model, key, load(key) if untied else shared)


def _load_quantized(key: str, layer: nn.Linear, config: QuantConfig, store: _Store) -> QuantLinear:
    inputs, outputs = layer.in_features, layer.out_features
    groups, remainder = divmod(inputs, config.inputs_per_group(inputs))
    if remainder or outputs % gemm.CODES_PER_WORD:
        raise store.error(f"packs {key}, whose shape {[outputs, inputs]} doesn't fit groups of {config.group_size}")
    scale_dtype = torch.bfloat16 if store.tensors[f"{key}.scales"].dtype == torch.bfloat16 else torch.float16
    packed = {
        "qweight": store.take(f"{key}.qweight", [inputs, outputs // gemm.CODES_PER_WORD], torch.int32),
        "qzeros": store.take(f"{key}.qzeros", [groups, outputs // gemm.CODES_PER_WORD], torch.int32),
        "scales": store.take(f"{key}.scales", [groups, outputs], scale_dtype),
    }
    bias = None if layer.bias is None else store.take(f"{key}.bias", [outputs], layer.bias.dtype)
    try:
        return QuantLinear(gemm.unpack(packed), bias)
    except InputError as error:
        raise CheckpointError(f"Can't load {key} of {store.name}: {error}") from error
