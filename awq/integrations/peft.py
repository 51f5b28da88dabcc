"""peft's LoRA on awq's layers."""

import functools
from collections.abc import Callable
from typing import Any

from peft.tuners import tuners_utils
from peft.tuners.lora import layer, model
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from awq.compat.linear import StoredLinear
from awq.errors import InputError
from awq.modules.embedding import TiedHead
from awq.modules.packed import PackedModule
from awq.modules.quant_linear import QuantLinear

_USE_DENSE = "Write a 16-bit copy with `awq convert DIR OUT --format dense`, and"


class QuantLoraLinear(layer.Linear):
    """peft's own LoRA layer, less what needs to read or write a dense weight."""

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        settings = vars(kwargs["config"]) if "config" in kwargs else kwargs  # by peft's version
        start = settings.get("init_lora_weights", True)
        if settings.get("use_dora") or str(start).lower().startswith(("pissa", "olora", "loftq", "corda", "lora_ga")):
            what = "DoRA" if settings.get("use_dora") else f"init_lora_weights={start!r}"
            raise InputError(f"{what} needs dense weights, and these are quantized. {_USE_DENSE} train on that.")
        super().update_layer(*args, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise InputError(
            "An adapter can't be merged into quantized weights: its changes are mostly so small that rounding "
            f"would erase them. Run it unmerged. Or: {_USE_DENSE} merge the adapter into that."
        )


def install() -> None:
    if not hasattr(model.dispatch_awq, "__wrapped__"):
        model.dispatch_awq = _wrapping_ours(model.dispatch_awq)
        expand = tuners_utils._maybe_include_all_linear_layers
        tuners_utils._maybe_include_all_linear_layers = _counting_ours_as_linear(expand)
        wrapper: Any = ModulesToSaveWrapper
        wrapper.__init__ = _refusing_ours(wrapper.__init__)


def _wrapping_ours(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(dispatch)
    def dispatch_awq(target: Any, adapter_name: str, **kwargs: Any) -> Any:
        base = target.get_base_layer() if isinstance(target, tuners_utils.BaseTunerLayer) else target
        if not isinstance(base, QuantLinear | StoredLinear):
            return dispatch(target, adapter_name, **kwargs)
        # The names by which peft finds a quantized layer's sizes, and its device as it moves.
        vars(base).update(infeatures=base.in_features, outfeatures=base.out_features)
        if not hasattr(base, "qweight"):
            base.register_buffer("qweight", base.get_buffer("packed").new_empty(0), persistent=False)
        return QuantLoraLinear(target, adapter_name, **kwargs)

    return dispatch_awq


def _refusing_ours(initialize: Callable[..., None]) -> Callable[..., None]:
    """A module in `modules_to_save` is trained whole. Ours have no parameters, and would silently not learn."""

    @functools.wraps(initialize)
    def __init__(wrapper: Any, module_to_save: nn.Module, *args: Any, **kwargs: Any) -> None:
        if isinstance(module_to_save, PackedModule | TiedHead):
            raise InputError(f"modules_to_save names a module that is quantized. {_USE_DENSE} train on that.")
        initialize(wrapper, module_to_save, *args, **kwargs)

    return __init__


def _counting_ours_as_linear(expand: Callable[..., Any]) -> Callable[..., Any]:
    """Add awq's layers to `target_modules="all-linear"`, which knows only torch's own class."""

    @functools.wraps(expand)
    def expand_all_linear(config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        wants_all = str(getattr(config, "target_modules", None)).lower() == "all-linear"
        config = expand(config, model, *args, **kwargs)
        if wants_all:
            head = getattr(model, "get_output_embeddings", lambda: None)()  # which "all-linear" never includes
            ours = [name for name, module in model.named_modules() if isinstance(module, QuantLinear | StoredLinear)]
            config.target_modules |= {name for name in ours if not name.endswith(".base_layer")}
            # peft looks for it only in a PreTrainedModel, and lists a layer by its whole name or by the last part.
            for name in (name for name, module in model.named_modules() if module is head):
                config.target_modules -= {name, name.rpartition(".")[2]}
        return config

    return expand_all_linear
