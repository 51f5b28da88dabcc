"""Reads what matters from an extension module of any platform, without loading it."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import lief
from packaging.version import Version

lief.logging.disable()

# nvcc embeds one fat binary for each source file: a header, then one image for each architecture.
FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # Magic, version, bytes of header; 8 more give the images' bytes.
IMAGE_HEADER = struct.Struct("<H2xIQ8xHHI8xQ")  # Kind, header bytes, payload bytes, minor, major, SM, flags.
IMAGE_KINDS = {1: "compute", 2: "sm"}
ARCH_SPECIFIC = 1 << 20  # The `a` of sm_90a.


@dataclass(frozen=True)
class Image:
    architecture: str  # sm_90a for machine code, compute_90 for PTX.
    version: str  # For PTX, that of the instruction set.


@dataclass
class Binary:
    platform: str  # As in matrix.toml.
    libraries: list[str]
    exports: list[str]
    run_paths: list[str] = field(default_factory=list)
    symbol_versions: dict[str, Version] = field(default_factory=dict)  # The newest needed of GLIBC, GLIBCXX, ...
    oldest_macos: Version | None = None
    fatbins: list[list[Image]] = field(default_factory=list)


def read(path: Path) -> Binary | None:
    """None if the file is not an ELF, PE or Mach-O binary."""
    parsed = lief.parse(str(path))
    if isinstance(parsed, lief.ELF.Binary):
        binary = read_elf(parsed)
    elif isinstance(parsed, lief.PE.Binary):
        machine = parsed.header.machine.name.lower().replace("amd64", "x86_64")
        binary = Binary(f"windows-{machine}", list(map(str, parsed.libraries)), exports(parsed))
    elif isinstance(parsed, lief.MachO.Binary):
        binary = read_macho(parsed)
    else:
        return None
    binary.fatbins = list(fatbins(path.read_bytes()))
    return binary


def exports(parsed: lief.Binary) -> list[str]:
    return sorted({str(function.name) for function in parsed.exported_functions})


def read_elf(elf: lief.ELF.Binary) -> Binary:
    binary = Binary(f"linux-{elf.header.machine_type.name.lower()}", list(map(str, elf.libraries)), exports(elf))
    for entry in elf.dynamic_entries:
        if isinstance(entry, lief.ELF.DynamicEntryRpath | lief.ELF.DynamicEntryRunPath):
            binary.run_paths += entry.paths
    for requirement in elf.symbols_version_requirement:
        for symbol in requirement.get_auxiliary_symbols():
            if match := re.fullmatch(r"([A-Z]+)_([\d.]+)", str(symbol.name)):
                version = Version(match[2])
                binary.symbol_versions[match[1]] = max(version, binary.symbol_versions.get(match[1], version))
    return binary


def read_macho(macho: lief.MachO.Binary) -> Binary:
    return Binary(
        platform=f"macos-{macho.header.cpu_type.name.lower()}",
        libraries=[Path(library.name).name for library in macho.libraries],
        exports=[name.removeprefix("_") for name in exports(macho)],
        run_paths=[command.path for command in macho.rpaths],
        oldest_macos=Version(".".join(map(str, macho.build_version.minos))) if macho.build_version else None,
    )


def fatbins(data: bytes) -> Iterator[list[Image]]:
    """The device code in a binary, as `cuobjdump --list-elf --list-ptx` gives it, with no toolkit needed."""
    for match in re.finditer(re.escape(FATBIN_MAGIC), data):
        offset = match.end() + 8
        end = offset + int.from_bytes(data[match.end() : offset], "little")
        images = []
        while offset + IMAGE_HEADER.size <= end <= len(data):
            kind, header_bytes, payload_bytes, minor, major, sm, flags = IMAGE_HEADER.unpack_from(data, offset)
            if kind not in IMAGE_KINDS or header_bytes < IMAGE_HEADER.size:
                break
            images.append(Image(f"{IMAGE_KINDS[kind]}_{sm}{'a' if flags & ARCH_SPECIFIC else ''}", f"{major}.{minor}"))
            offset += header_bytes + payload_bytes
        if images and offset == end:  # Otherwise those bytes were the magic number by chance.
            yield images
