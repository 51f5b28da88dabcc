"""Numbers of bytes, as people write and read them."""

import math
import re

from awq.errors import InputError

_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def parse_size(size: object, setting: str) -> int:
    """The number of bytes in a number, or in a size such as "5GB"."""
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([A-Z]*)\s*", str(size).upper())
    if not match or match[2] not in _UNITS:
        raise InputError(f"{setting} must be a number of bytes or a size such as '5GB', not {size!r}.")
    return int(float(match[1]) * _UNITS[match[2]])


def size(count: int) -> str:
    """A number of bytes in decimal units, such as "5.0 GB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def size_to_type(count: int) -> str:
    """At least `count` bytes, as `parse_size` reads it, such as "36.41MB"."""
    unit = "GB" if count >= 1e9 else "MB" if count >= 1e6 else "KB"
    return f"{math.ceil((count + 1) * 100 / _UNITS[unit]) / 100:g}{unit}"
