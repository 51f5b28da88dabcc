"""How transformers knows a model that awq has loaded: by its quantization config and its quantizer."""

from typing import TYPE_CHECKING, Any

from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from awq.errors import AWQError

if TYPE_CHECKING:  # this module is imported while transformers is
    from awq.integrations.publish import Provenance


class AwqConfig(QuantizationConfigMixin):
    """Quantization settings as they are stored: transformers' class of this name refuses or respells some."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings, quant_method=QuantizationMethod(settings.get("quant_method", "awq")))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "quant_method": self.quant_method.value}

    to_diff_dict = to_dict


class HandoverError(AWQError):
    """Unwinds transformers' `from_pretrained` as soon as it has seen an AWQ config."""


class AwqQuantizer(HfQuantizer):
    requires_calibration = True  # transformers then refuses to quantize with it
    provenance: "Provenance"

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        raise HandoverError("This `from_pretrained` was looked up before `import awq`. Import awq first.")

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False) or not hasattr(model, "disk_names"):
            return None, {}  # an adapter alone, or a model's trunk: each is saved under its own names
        return model.disk_names.to_disk(model.state_dict()) | model.carried_tensors, {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Abstract in transformers 4, as is the next. Neither is reached."""

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        pass


def adopt(model: Any, settings: dict[str, Any], provenance: "Provenance") -> None:
    """Tells transformers that a model is quantized, so that it saves it so. `settings` are as in config.json."""
    model.config.quantization_config = AwqConfig(**settings)
    method = model.config.quantization_config.quant_method
    # transformers refuses to cast a GPTQ model, which awq's layers take as any other.
    model.quantization_method = QuantizationMethod.AWQ if method == QuantizationMethod.GPTQ else method
    model.hf_quantizer = AwqQuantizer(model.config.quantization_config)
    model.hf_quantizer.provenance = provenance
    # The quantizer's state dict has the names for the disk already, so neither transformers 5 nor 4 may rename it.
    model._weight_conversions, model._checkpoint_conversion_mapping = [], {}
