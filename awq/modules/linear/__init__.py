"""AutoAWQ's layer classes. peft 0.17 and 0.18 import one for any model, as soon as a package named awq exists."""

from awq.modules.linear.gemm import WQLinear_GEMM
from awq.modules.linear.gemv import WQLinear_GEMV

__all__ = ["WQLinear_GEMM", "WQLinear_GEMV"]
