"""The shared expert's gate on a GPU: torch's three small kernels, which never wait for the host."""

from awq.ops.shared_expert.reference import add_shared_expert

__all__ = ["add_shared_expert"]
