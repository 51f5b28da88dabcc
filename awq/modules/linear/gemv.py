"""AutoAWQ's layer for the GEMV format, where transformers 4 looks for it."""

from awq.config import GEMV
from awq.modules.linear.base import StoredLinear


class WQLinear_GEMV(StoredLinear):
    format = GEMV
