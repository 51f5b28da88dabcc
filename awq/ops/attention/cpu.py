from awq.ops.attention.reference import cached_attention

__all__ = ["cached_attention"]
