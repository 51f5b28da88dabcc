"""The shape of the package: what may import what, and that a class's name is enough to find it."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import awq

LEVELS = [
    {"errors", "support"},
    {"quant"},
    {"corpus", "formats", "_native"},
    {"ops"},
    {"modules"},
    {"checkpoint"},
    {"hf", "vllm"},
    {"gguf"},
    {"quantize", "engine"},
    {"compat"},
    {"auto", "evaluate", "integrations", "__init__"},
    {"runnable"},
    {"serve"},
    {"bench", "cli", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
SIBLINGS_KEPT_APART = {"quantize", "engine"}
AUTOAWQ_PATHS = ("awq.modules.linear", "awq.utils")  # other libraries import these, which only pass names on
PACKAGE = Path(awq.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path.read_bytes()
    for path in PACKAGE.rglob("*.py")
}


def imported(code):
    """The modules of awq that the code imports, anywhere in it."""
    for node in ast.walk(ast.parse(code)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names = [name if name in SOURCES or name == "awq._native" else node.module for name in members]
        yield from (name for name in names if name.partition(".")[0] == "awq")


def part_of(module):
    return "compat" if module.startswith(AUTOAWQ_PATHS) else f"{module}.__init__".split(".")[1]


def violations(part, code):
    return [
        other
        for other in map(part_of, imported(code))
        if LEVEL[other] > LEVEL[part]
        or {part, other} == SIBLINGS_KEPT_APART
        or (other == "_native" and part not in ("ops", "_native"))
    ]


def test_imports_go_only_down():
    assert "awq.auto" in SOURCES
    found = {module: violations(part_of(module), code) for module, code in SOURCES.items()}
    assert {module: parts for module, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("part", "code"),
    [
        ("ops", "from awq.modules.quant_linear import QuantLinear"),
        ("hf", "def late():\n    import awq.auto"),
        ("hf", "from awq import AutoAWQForCausalLM"),
        ("hf", "import awq"),
        ("hf", "from awq.modules.linear import WQLinear_GEMM"),
        ("quantize", "from awq import engine"),
        ("cli", "from awq import _native"),
    ],
)
def test_a_wrong_import_is_noticed(part, code):
    assert violations(part, code)


def test_no_imports_form_a_circle():
    graph = {module: set(imported(code)) for module, code in SOURCES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= SOURCES.keys()


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, code in SOURCES.items():
        for node in ast.parse(code).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_the_package_and_its_help_need_no_torch():
    code = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None); sys.argv[1:] = ['--help']; "
        "import awq; assert awq.__version__; runpy.run_module('awq')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(command in result.stdout for command in ("quantize", "generate", "eval", "doctor", "bench"))
