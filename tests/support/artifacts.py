"""Small, real artifacts for the release tools' tests: compiled modules in wheels, sdists and conda packages."""

import base64
import functools
import hashlib
import io
import json
import platform
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

LINUX = "manylinux_2_28_x86_64"
PYTHON_FILES = ("awq/__init__.py", "awq_inference_engine/__init__.py", "_awq_command.py", "_awq_vllm.py")
CU121 = ("sm_75", "sm_80", "sm_86", "sm_90a", "compute_90")
CU128 = ("sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_100")

needs_linux_compiler = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cc"),
    reason="needs a C compiler on x86-64 Linux",
)


def fatbin(architectures=CU121, ptx_isa=(8, 1)):
    images = b""
    for name in architectures:
        kind, (major, minor) = (1, ptx_isa) if name.startswith("compute") else (2, (1, 7))
        sm, flags = int(name.partition("_")[2].rstrip("a")), 0x11 | name.endswith("a") << 20
        images += struct.pack("<HHIQ8xHHI8xQ16x", kind, 0x101, 64, 8, minor, major, sm, flags) + b"payload."
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(images)) + images


@functools.cache
def module(name, *, data=b"", code="", links=None, symbol_version=None, flags=()):
    """A shared object that exports PyInit_<name>, holds `data`, and needs the library `links`."""
    with tempfile.TemporaryDirectory() as folder:

        def compile_(output, source, *options):
            command = ["cc", "-shared", "-fPIC", "-nostdlib", "-o", output, "-xc", "-", "-xnone", *options]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
            return Path(folder, output).read_bytes()

        if links:
            Path(folder, "versions").write_text(f"{symbol_version or ''} {{ global: needed; }};")
            compile_(links, "void needed(void) {}", f"-Wl,-soname,{links},--version-script=versions")
            code, flags = f"{code} void needed(void); void use(void) {{ needed(); }}", (*flags, links)
        array = f"const unsigned char data[] = {{{', '.join(map(str, data + b'.'))}}};"
        return compile_("module.so", f"{array} {code} void *PyInit_{name}(void) {{ return 0; }}", *flags)


def package(cuda=None):
    files = dict.fromkeys(PYTHON_FILES, b"") | {"awq/_cpu.abi3.so": module("_cpu")}
    return files | ({"awq/_cuda.abi3.so": module("_cuda", data=cuda)} if cuda else {})


def metadata(version, torch=">=2.4"):
    return (
        f"Metadata-Version: 2.1\nName: awq\nVersion: {version}\nRequires-Python: >=3.10\nRequires-Dist: torch{torch}\n"
    )


def wheel(folder, version, files, *, tag=f"cp310-abi3-{LINUX}", torch=">=2.4", tampered=None):
    """`tampered` replaces files after RECORD is written."""
    info = f"awq-{version}.dist-info"
    files = {
        f"{info}/METADATA": metadata(version, torch).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    } | files
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}
    record = "".join(f"{name},sha256={digests[name].rstrip('=')},{len(data)}\n" for name, data in files.items())
    files |= {f"{info}/RECORD": f"{record}{info}/RECORD,,\n".encode()} | (tampered or {})
    path = folder / f"awq-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            if data is not None:
                archive.writestr(zipfile.ZipInfo(name, (2026, 1, 1, 0, 0, 0)), data)
    return path


def tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def sdist(folder, version, *, without=None, extra=None):
    names = ["LICENSE", "setup.py", "CMakeLists.txt", "cmake/Extension.cmake", *PYTHON_FILES]
    files = dict.fromkeys([*names, "awq_cpu/a.cpp", "awq_cuda/a.cu", extra or "README.md"], b"")
    files["PKG-INFO"] = metadata(version).encode()
    path = folder / f"awq-{version}.tar.gz"
    path.write_bytes(tar({f"awq-{version}/{name}": data for name, data in files.items() if name != without}, "w:gz"))
    return path


def conda_package(folder, version, build, files, depends=(), name="awq"):
    index = {"name": name, "version": version, "subdir": "linux-64", "build": build, "depends": list(depends)}
    parts = {
        "info": {"info/index.json": json.dumps(index).encode()},
        "pkg": {f"site-packages/{path}": data for path, data in files.items()},
    }
    path = folder / "linux-64" / f"{name}-{version}-{build}.conda"
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for part, members in parts.items():
            archive.writestr(f"{part}-{path.stem}.tar.zst", stored_zstd(tar(members)))
    return path


def stored_zstd(data, block=1 << 16):
    """A Zstandard frame of uncompressed blocks, which takes no library to write."""
    frame = struct.pack("<IBI", 0xFD2FB528, 0xA0, len(data))
    for start in range(0, len(data), block):
        chunk = data[start : start + block]
        frame += (len(chunk) << 3 | (start + block >= len(data))).to_bytes(3, "little") + chunk
    return frame
