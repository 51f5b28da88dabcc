from awq.ops.norm.reference import rms_norm

__all__ = ["rms_norm"]
