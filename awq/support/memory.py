"""How much memory this process may take."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

CGROUPS = Path("/sys/fs/cgroup")


def host_memory() -> float:
    """The most bytes that this process could ever keep in RAM: the machine's, or a cgroup's limit if that is lower."""
    try:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows, which grants only what it has
        return math.inf
    return min([physical, *_cgroup_limits()])


def free_memory(device: torch.device) -> float:
    """The bytes that this process may still take. The host's are known only on Linux, and are infinite elsewhere."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    try:
        status, limits, machine = (
            Path("/proc", name).read_text() for name in ("self/status", "self/limits", "meminfo")
        )
    except OSError:
        return math.inf
    rooms = [
        _kilobytes(machine, "MemAvailable"),
        *(limit - _kilobytes(status, "RssAnon") for limit in _cgroup_limits()),
    ]
    for name, used in (("address space", "VmSize"), ("data size", "VmData")):
        if limit := re.search(rf"Max {name} +(\d+)", limits):
            rooms.append(int(limit[1]) - _kilobytes(status, used))
    return min(rooms)


def peak_memory() -> int:
    """The most bytes that this process has had in RAM so far. It is known only on Linux, and is 0 elsewhere."""
    try:
        return _kilobytes(Path("/proc/self/status").read_text(), "VmHWM")
    except OSError:
        return 0


def _kilobytes(text: str, key: str) -> int:
    match = re.search(rf"^{key}:\s+(\d+) kB", text, re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


def _cgroup_limits() -> Iterator[int]:
    """The memory limits in bytes of this process's cgroup and of those above it, in either version of cgroups."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield int((CGROUPS / controllers / folder.relative_to("/") / name).read_text())
