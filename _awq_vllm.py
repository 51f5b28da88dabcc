"""Offers `--quantization awq_kernels` to vLLM, which calls `register` in each of its processes.

It lies outside the package, so that without the flag nothing of awq is imported, nor its hook for transformers.
"""

import sys
from importlib import import_module, metadata
from typing import Any

METHOD = "awq_kernels"
TESTED = "0.26 and 0.36"


def plugin() -> Any:
    """The plugin's module, or an error that says why it doesn't fit this vLLM."""
    try:
        return import_module("awq.vllm.configs")
    except Exception as error:  # a release that has changed its insides can raise anything
        raise RuntimeError(_misfit(error)) from error


def register() -> None:
    try:
        methods = import_module("vllm.model_executor.layers.quantization")
        if METHOD not in methods.QUANTIZATION_METHODS:
            methods.register_quantization_config(METHOD)(_chooser(methods.QuantizationConfig))
    except Exception as error:
        if any(argument.endswith(METHOD) for argument in sys.argv):
            raise RuntimeError(_misfit(error)) from error


def _chooser(base: Any) -> type:
    class Chooser(base):
        """It is never made: vLLM asks the class for the config of a checkpoint."""

        @classmethod
        def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **_: Any) -> str | None:
            return METHOD if user_quant == METHOD else None

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return plugin().config_for(config)

        @staticmethod
        def get_config_filenames() -> list[str]:
            return ["quant_config.json", "quantize_config.json"]

    return Chooser


def _misfit(error: Exception) -> str:
    return (
        f"--quantization {METHOD} doesn't work with vLLM {metadata.version('vllm')} ({error!r}). It is tested with "
        f"{TESTED}. Leave the flag out, upgrade awq, or install one of those."
    )


if __name__ == "__main__":  # as `awq doctor` runs it
    try:
        plugin()
    except RuntimeError as misfit:
        sys.exit(str(misfit))
