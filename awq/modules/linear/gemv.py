"""Where transformers 4 and peft look for AutoAWQ's GEMV layer."""

from awq.compat.linear import WQLinear_GEMV

__all__ = ["WQLinear_GEMV"]
