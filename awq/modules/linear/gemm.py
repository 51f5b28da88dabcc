"""AutoAWQ's layer for the GEMM format, where transformers 4 looks for it."""

from awq.config import GEMM
from awq.modules.linear.base import StoredLinear


class WQLinear_GEMM(StoredLinear):
    format = GEMM
