from awq.ops.activation.reference import gated_activation

__all__ = ["gated_activation"]
