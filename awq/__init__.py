"""Activation-aware quantization of language models to 2 to 8 bits."""

from typing import TYPE_CHECKING, Any

from awq import integrations

if TYPE_CHECKING:
    from awq.auto import AutoAWQForCausalLM

__all__ = ["AutoAWQForCausalLM", "__version__"]
__version__: str

integrations.watch()


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that `import awq` costs nothing and `awq doctor` works beside a broken torch.
    if name == "AutoAWQForCausalLM":
        from awq.auto import AutoAWQForCausalLM

        return AutoAWQForCausalLM
    if name == "__version__":
        from awq.support.version import version

        return version()
    raise AttributeError(f"module 'awq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
