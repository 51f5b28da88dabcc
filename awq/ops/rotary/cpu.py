from awq.ops.rotary.reference import rotate_and_cache

__all__ = ["rotate_and_cache"]
