"""What AutoAWQ's example scripts import from here."""

from awq.hf.devices import resolve_device

__all__ = ["get_best_device"]


def get_best_device() -> str:
    """Where `from_quantized` puts a model that fits one device: "cuda:0", say, or "cpu"."""
    return str(resolve_device(None))
