"""The gate that every artifact passes before it is published. Each function yields what is wrong."""

import argparse
import base64
import csv
import hashlib
import json
import re
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from email.parser import HeaderParser
from pathlib import Path

from conda_package_streaming.extract import extract as extract_conda
from packaging.requirements import Requirement
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from ci import binary, matrix
from ci.binary import Binary
from ci.matrix import Platform, Variant
from ci.shell import ReleaseError, say, scratch

MAX_BYTES = 25_000_000
UNVERSIONED = Version("0.0.0")  # What setup.py gives when it finds neither git nor an sdist's metadata.

# Any of these would tie the binary to one torch, one driver, one Python or a second thread pool.
NEVER_LINKED = {
    r"(lib)?(torch|c10|caffe2)": "torch",
    r"libcuda\.|nvcuda|libnvidia-": "the CUDA driver",
    r"(lib)?(cudart|cublas|nvrtc)": "a shared CUDA library",
    r"libpython|python3\d": "one version of Python",
    r"lib[gi]?omp|vcomp": "an OpenMP runtime of its own",
}
# What every machine of a platform has.
SYSTEM_LIBRARIES = {
    "linux": r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.\d",
    "windows": r"(python3|kernel32|advapi32|user32|vcruntime140(_1)?|(api|ext)-ms-win-[\w-]+)\.dll",
    "macos": r"lib(system\.b|c\+\+\.1)\.dylib",
}
MANYLINUX_SYMBOLS = {"GLIBC": matrix.GLIBC, "GLIBCXX": "3.4.24", "CXXABI": "1.3.11", "GCC": "7.0.0"}
# All that is installed.
IMPORTABLE = ["awq/__init__.py", "awq_inference_engine/__init__.py", "_awq_command.py", "_awq_vllm.py"]
SDIST_FILES = ["PKG-INFO", "LICENSE", "setup.py", "CMakeLists.txt", "cmake/Extension.cmake", *IMPORTABLE]


def require(artifact: Path, variant: Variant | None = None) -> None:
    if found := problems(artifact, variant):
        raise ReleaseError(f"{artifact.name} is not fit to publish:" + "".join(f"\n  - {problem}" for problem in found))
    say(f"{artifact.name} passes ({artifact.stat().st_size / 1e6:.1f} MB)")


def problems(artifact: Path, variant: Variant | None = None) -> list[str]:
    """`variant` is for a wheel whose label is not in the matrix."""
    if not artifact.is_file():
        return ["there is no such file"]
    size = artifact.stat().st_size
    found = [f"it is too large: {size / 1e6:.1f} MB, over {MAX_BYTES / 1e6:.0f}"] if size >= MAX_BYTES else []
    try:
        if artifact.suffix == ".whl":
            found += wheel_problems(artifact, variant)
        elif artifact.suffix == ".conda":
            found += conda_problems(artifact)
        elif artifact.name.endswith(".tar.gz"):
            found += sdist_problems(artifact)
        else:
            found.append("it is not a wheel, an sdist or a conda package")
    except (OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile, tarfile.TarError) as error:
        found.append(f"it can't be read: {error}")
    return found


def wheel_problems(wheel: Path, variant: Variant | None) -> Iterator[str]:
    _, version, _, tags = parse_wheel_filename(wheel.name)
    python_tag, abi_tag, platform_tag = wheel.stem.split("-")[-3:]
    if f"{python_tag}-{abi_tag}" != matrix.ABI_TAG:
        yield f"its ABI tag is {python_tag}-{abi_tag}, not {matrix.ABI_TAG}"
    platform = next((platform for platform in matrix.PLATFORMS.values() if platform.tag == platform_tag), None)
    if platform is None:
        yield f"its platform tag {platform_tag} is not in ci/matrix.toml"
        return
    if variant is None:
        if (label := version.local or platform.default) not in platform.variants:
            yield f"its label +{label} is not a variant of {platform.name}"
            return
        variant = matrix.VARIANTS[label]

    with scratch() as root, zipfile.ZipFile(wheel) as archive:
        archive.extractall(root)
        info = root / f"awq-{version}.dist-info"
        inside = HeaderParser().parsestr((info / "WHEEL").read_text(encoding="utf-8")).get_all("Tag", [])
        if set(inside) != set(map(str, tags)):
            yield f"its name and its WHEEL file give different tags: {', '.join(inside)}"
        expected = {info.name, *(Path(name).parts[0] for name in IMPORTABLE)}
        if strays := sorted(path.name for path in root.iterdir() if path.name not in expected):
            yield f"it installs more than the package: {', '.join(strays)}"
        yield from metadata_problems((info / "METADATA").read_text(encoding="utf-8"), version)
        yield from record_problems(root, info / "RECORD")
        yield from package_problems(root, platform, variant, self_contained=True)


def metadata_problems(text: str, version: Version) -> Iterator[str]:
    metadata = HeaderParser().parsestr(text)
    if metadata["Version"] != str(version):
        yield f"its name says version {version}, and its metadata {metadata['Version']}"
    if Version(version.public) == UNVERSIONED:
        yield "it has no version: it was built without the git history"
    for requirement in map(Requirement, metadata.get_all("Requires-Dist", [])):
        refused = [torch for torch in matrix.TORCHES if torch not in requirement.specifier]
        if requirement.name == "torch" and refused:
            yield f"installing it would replace torch {', '.join(refused)}"


def record_problems(root: Path, record: Path) -> Iterator[str]:
    listed = {row[0]: row[1] for row in csv.reader(record.read_text(encoding="utf-8").splitlines()) if row}
    for path in sorted(root.rglob("*")):
        if path.is_file() and path != record:
            name = path.relative_to(root).as_posix()
            digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
            if listed.pop(name, None) != f"sha256={digest}":
                yield f"{name} does not match RECORD"
    yield from (f"{name} is in RECORD, and missing" for name, digest in listed.items() if digest)


def sdist_problems(sdist: Path) -> Iterator[str]:
    _, version = parse_sdist_filename(sdist.name)
    if version.local:
        yield f"PyPI refuses its label +{version.local}"
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
        yield from (f"it lacks {name}" for name in SDIST_FILES if name not in names)
        if metadata := "PKG-INFO" in names and archive.extractfile(f"awq-{version}/PKG-INFO"):
            yield from metadata_problems(metadata.read().decode(), version)
    for folder, suffix in (("awq_cpu/", ".cpp"), ("awq_cuda/", ".cu")):
        if not any(name.startswith(folder) and name.endswith(suffix) for name in names):
            yield f"it lacks the sources of {folder}"
    yield from (f"it holds a binary, {name}" for name in sorted(names) if name.endswith((".so", ".pyd", ".o")))


def conda_problems(package: Path) -> Iterator[str]:
    with scratch() as root:
        extract_conda(package, root)
        index = json.loads((root / "info" / "index.json").read_text(encoding="utf-8"))
        if index["name"] != "awq":  # An extra, which has only dependencies.
            if f"awq {index['version']}" not in index["depends"]:  # That is how conda-build writes ==.
                yield f"it doesn't depend on awq =={index['version']}"
            return
        platform = next((platform for platform in matrix.PLATFORMS.values() if platform.conda == index["subdir"]), None)
        label = index["build"].partition("_")[0].replace("cuda", "cu")
        if platform is None or label not in platform.variants:
            yield f"{index['subdir']} with build {index['build']} is not in ci/matrix.toml"
            return
        variant = matrix.VARIANTS[label]
        driver = [entry for entry in index["depends"] if entry.startswith("__cuda")]
        if driver != ([f"__cuda >={variant.cuda}"] if variant.cuda else []):
            yield f"the solver would offer it to the wrong machines: it depends on {driver or 'no __cuda'}"
        yield from package_problems(root / "site-packages", platform, variant, self_contained=False)


def package_problems(site: Path, platform: Platform, variant: Variant, *, self_contained: bool) -> Iterator[str]:
    """`self_contained` is false for conda, whose packages get their C++ runtime from the environment."""
    yield from (f"it lacks {name}" for name in IMPORTABLE if not (site / name).is_file())
    suffix = ".pyd" if platform.system == "windows" else ".abi3.so"
    expected = {f"_{kind.lower()}{suffix}": kind for kind in (["CPU", "CUDA"] if variant.cuda else ["CPU"])}
    present = {path.name: path for path in sorted(site.rglob("*")) if re.search(r"\.(so|pyd|dll|dylib)\b", path.name)}
    yield from (f"the {kind} extension, {name}, is missing" for name, kind in expected.items() if name not in present)
    for name, path in present.items():
        if name not in expected:
            yield f"{name} doesn't belong in a {variant.name} build"
        elif (module := binary.read(path)) is None:
            yield f"{name} is not a binary"
        else:
            found = [*module_problems(module, name.partition(".")[0], platform), *abi_problems(path)]
            if self_contained:
                found += portability_problems(module, platform)
            if expected[name] == "CUDA":
                found += device_code_problems(module, variant)
            yield from (f"{name} {problem}" for problem in found)


def module_problems(module: Binary, name: str, platform: Platform) -> Iterator[str]:
    if module.platform != platform.name:
        yield f"is for {module.platform}, and the platform tag says {platform.name}"
    if f"PyInit_{name}" not in module.exports:
        yield f"doesn't export PyInit_{name}"
    if leaked := [symbol for symbol in module.exports if symbol.lstrip("_").startswith("cuda")]:
        yield f"exports its CUDA runtime ({leaked[0]}), which could take the place of torch's"
    for library in module.libraries:
        for pattern, what in NEVER_LINKED.items():
            if re.match(pattern, library.lower()):
                yield f"links {what} ({library})"


def abi_problems(path: Path) -> Iterator[str]:
    audit = [sys.executable, "-m", "abi3audit", "--strict", "--report", "--assume-minimum-abi3", matrix.PYTHONS[0]]
    done = subprocess.run([*audit, str(path)], capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        yield f"is not abi3 for Python {matrix.PYTHONS[0]}: {(done.stdout or done.stderr).strip()}"


def portability_problems(module: Binary, platform: Platform) -> Iterator[str]:
    for library in module.libraries:
        if not re.fullmatch(SYSTEM_LIBRARIES[platform.system], library.lower()):
            yield f"needs {library}, which is no part of the system"
    yield from (f"searches {path} for libraries" for path in module.run_paths if path.startswith("/"))
    for family, needed in module.symbol_versions.items():
        if family in MANYLINUX_SYMBOLS and needed > Version(MANYLINUX_SYMBOLS[family]):
            yield f"needs {family}_{needed}, newer than the platform tag {platform.tag} allows"
    promised = re.match(r"macosx_(\d+)_(\d+)", platform.tag)
    if promised and module.oldest_macos and module.oldest_macos > Version(".".join(promised.groups())):
        yield f"needs macOS {module.oldest_macos}, newer than the platform tag {platform.tag} allows"


def device_code_problems(module: Binary, variant: Variant) -> Iterator[str]:
    # Every source file needs every architecture: the driver picks an image from each fat binary separately.
    per_file = [{image.architecture for image in fatbin} for fatbin in module.fatbins] or [set()]
    if missing := [name for name in variant.architectures if any(name not in present for present in per_file)]:
        yield f"lacks code for {', '.join(missing)}"
    if extra := sorted(set().union(*per_file) - set(variant.architectures)):
        yield f"has code for {', '.join(extra)}, which ci/matrix.toml doesn't list"
    versions = {image.version for fatbin in module.fatbins for image in fatbin if "compute" in image.architecture}
    if versions - {variant.ptx_isa}:
        yield f"was not built by CUDA {variant.cuda}: its PTX is {', '.join(sorted(versions))}, not {variant.ptx_isa}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifacts", nargs="+", type=Path, metavar="FILE")


def main(args: argparse.Namespace) -> None:
    failures = []
    for artifact in args.artifacts:
        try:
            require(artifact)
        except ReleaseError as error:
            failures.append(str(error))
    if failures:
        raise ReleaseError("\n".join(failures))
