"""Where transformers 4 and peft look for AutoAWQ's GEMM layer."""

from awq.compat.linear import WQLinear_GEMM

__all__ = ["WQLinear_GEMM"]
