"""vLLM's own config for each format, with awq's kernels for the layers that they can run.

vLLM knows how each model renames and joins the checkpoint's layers, so its config says which are quantized and how.
"""

from typing import Any

from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override, is_layer_gptq_quantized
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from _awq_vllm import METHOD
from awq.checkpoint.files import GPTQ_SETTINGS, with_gptq_file
from awq.errors import InputError, KernelError
from awq.formats import COMPRESSED, GEMM
from awq.formats.base import Format
from awq.formats.config import QuantConfig, method_of
from awq.formats.gptq import GptqFormat
from awq.quant.spec import WeightSpec
from awq.vllm.experts import PackedExpertsMethod
from awq.vllm.fusion import install_pass
from awq.vllm.linear import PackedLinearMethod, PackedVocabularyMethod, PlainHeadMethod

logger = init_logger("vllm.awq")  # vLLM shows only its own loggers


def config_for(settings: dict[str, Any]) -> Any:
    """The config for a checkpoint's `quantization_config`."""
    if method_of(settings) == COMPRESSED.name:  # each layer has its own scheme, and vLLM takes those that we don't
        return CompressedOnKernels.from_config(settings)
    try:
        stored = QuantConfig.from_checkpoint(settings)
    except InputError as error:
        raise InputError(f"--quantization {METHOD} can't read this checkpoint, so leave it out. {error}") from error
    if isinstance(stored.format, GptqFormat):
        return GptqOnKernels(stored.format, settings)
    if stored.format != GEMM:
        raise InputError(
            f"--quantization {METHOD} takes AWQ GEMM, GPTQ and {COMPRESSED.name}, and this checkpoint is "
            f"{stored.format.title(stored.spec)}. Run it with `awq serve`, or see whether `awq convert` takes it."
        )
    config = AwqOnKernels.from_config({**settings, **stored.to_checkpoint()})
    config.spec = stored.spec
    return config


class OnKernels:
    """Goes before one of vLLM's configs in a class's bases."""

    format: Format
    has_left_layers = False  # to vLLM's kernels
    reads_tables = False  # of activation order

    def spec_of(self, layer: nn.Module, name: str) -> WeightSpec | None:
        """That of a linear layer, a head, an embedding or one expert's layer. None if it isn't quantized."""
        raise NotImplementedError

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        try:
            method = self._own_method(layer, prefix)
        except (InputError, KernelError) as obstacle:
            last = prefix.rpartition(".")[2] or "the embedding"
            logger.warning_once("awq leaves %s to vLLM's own kernels. %s", last, str(obstacle))
            method, self.has_left_layers = None, True
        if method is not None:
            self.reads_tables |= getattr(method, "index", None) is not None
            install_pass()
            logger.info_once("awq's kernels run the quantized layers.")
            return method
        method = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        return PlainHeadMethod() if method is None and isinstance(layer, ParallelLMHead) else method

    def get_checkpoint_weight_mapper(self) -> Any:
        """Later releases of vLLM drop the tables of activation order here. Their own layers have no place for them."""
        if self.has_left_layers and not self.reads_tables:
            return super().get_checkpoint_weight_mapper()  # type: ignore[misc]
        return WeightsMapper()

    def _own_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            linear = nn.Linear(1, 1, device="meta")  # a config may name layers by their class
            names = (layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name)
            first, down = (self.spec_of(linear, f"{prefix}.0.{name}") for name in names)
            return first and down and PackedExpertsMethod(layer, self.format, first, down)
        if not isinstance(layer, LinearBase | VocabParallelEmbedding) or not (spec := self.spec_of(layer, prefix)):
            return None
        kind = PackedLinearMethod if isinstance(layer, LinearBase) else PackedVocabularyMethod
        return kind(layer, self.format, spec)


class AwqOnKernels(OnKernels, AutoAWQConfig):
    format = GEMM
    spec: WeightSpec

    def spec_of(self, layer: nn.Module, name: str) -> WeightSpec | None:
        parent, dot, last = name.rpartition(".")
        spellings = [name, *(parent + dot + part for part in self.packed_modules_mapping.get(last, ()))]
        if ".experts.0." in name:  # vLLM asks about the whole module
            spellings = [name.rpartition(".0.")[0]]
        is_skipped = any(pattern in spelling for pattern in self.modules_to_not_convert for spelling in spellings)
        return None if is_skipped or _is_plain_end(layer, self.lm_head_quantized) else self.spec


class GptqOnKernels(OnKernels, AutoGPTQConfig):
    """It also takes the widths, zero points and orders that vLLM's kernels refuse."""

    def __init__(self, format: Format, settings: dict[str, Any]) -> None:
        self.format, self.settings, self.refusal = format, settings, None
        try:
            stock = AutoGPTQConfig.from_config(settings)
        except ValueError as refusal:
            self.refusal = str(refusal)
            usual = {"bits": 4, "sym": True, "desc_act": False, "dynamic": None}
            stock = AutoGPTQConfig.from_config({**settings, **usual})
        self.__dict__.update(vars(stock), dynamic=settings.get("dynamic") or {})

    def maybe_update_config(self, model_name: str, *args: Any, revision: str | None = None, **kwargs: Any) -> None:
        """config.json may lack the keys that say how zero points are stored, which vLLM's kernels never read."""
        super().maybe_update_config(model_name, *args, revision=revision, **kwargs)
        self.settings = with_gptq_file(self.settings, get_hf_file_to_dict(GPTQ_SETTINGS, model_name, revision) or {})
        self.format = GptqFormat.stated_by(self.settings)

    def spec_of(self, layer: nn.Module, name: str) -> WeightSpec | None:
        listed, rule = self.modules_in_block_to_quantize, get_dynamic_override(self, name)
        if rule is None and ".experts.0." in name:
            rule = get_dynamic_override(self, name.rpartition(".0.")[0])
        is_listed = not listed or is_layer_gptq_quantized(name, listed, self.packed_modules_mapping)
        if rule is False or not is_listed or _is_plain_end(layer, self.lm_head_quantized):
            return None
        return self.format.read_config({**self.settings, **(rule or {}), "dynamic": None}).default

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        is_stock = not isinstance(method, PackedLinearMethod | PackedExpertsMethod | PlainHeadMethod | None)
        if self.refusal and is_stock and not type(method).__name__.startswith("Unquantized"):
            raise InputError(f"awq's kernels can't run {prefix}, as the log says, and nor can vLLM's: {self.refusal}")
        return method


class CompressedOnKernels(OnKernels, CompressedTensorsConfig):
    format = COMPRESSED

    def spec_of(self, layer: nn.Module, name: str) -> WeightSpec | None:
        # By name first: vLLM 0.26 would let a joined layer's class come before the names of its parts.
        scheme = self.get_scheme_dict(nn.Module(), name) or self.get_scheme_dict(layer, name)
        if not scheme or scheme.get("weights") is None:
            return None
        stated = {
            key: each.model_dump(mode="json") if hasattr(each, "model_dump") else each for key, each in scheme.items()
        }
        settings = {"config_groups": {name: stated}, "transform_config": self.config.get("transform_config")}
        return COMPRESSED.read_config(settings).default


def _is_plain_end(layer: nn.Module, has_quantized_head: bool) -> bool:
    """AWQ and GPTQ never quantize the embedding, and say whether they do the head."""
    return isinstance(layer, VocabParallelEmbedding) and not (has_quantized_head and isinstance(layer, ParallelLMHead))
