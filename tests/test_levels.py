import ast
import subprocess
import sys
from pathlib import Path

import pytest

import awq

LEVELS = [
    {"config", "errors", "messages", "progress"},
    {"corpus", "formats", "_native"},
    {"ops"},
    {"modules"},
    {"models"},
    {"quantize", "engine"},
    {"auto", "evaluate", "integrations", "utils", "__init__"},
    {"bench", "cli", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
SIBLINGS_KEPT_APART = {"quantize", "engine"}
PACKAGE = Path(awq.__file__).parent


def imported_parts(code):
    """The parts of awq that the code imports, anywhere in it."""
    for node in ast.walk(ast.parse(code)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names if alias.name != "awq" or alias.asname]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names = [f"{node.value.id}.{node.attr}"]  # what a plain `import awq` is used for
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for top, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == "awq" and part != "__version__":
                yield part if part in LEVEL else "__init__"


def violations(part, code):
    return [
        other
        for other in imported_parts(code)
        if LEVEL[other] > LEVEL[part]
        or {part, other} == SIBLINGS_KEPT_APART
        or (other == "_native" and part not in ("ops", "_native"))
    ]


def test_imports_go_only_down():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    assert Path("auto.py") in files
    found = {str(path): violations(Path(path.parts[0]).stem, (PACKAGE / path).read_bytes()) for path in files}
    assert {path: parts for path, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("part", "code"),
    [
        ("ops", "from awq.modules.quant_linear import QuantLinear"),
        ("models", "def late():\n    import awq.auto"),
        ("models", "from awq import AutoAWQForCausalLM"),
        ("models", "import awq\nawq.AutoAWQForCausalLM"),
        ("quantize", "from awq import engine"),
        ("cli", "from awq import _native"),
    ],
)
def test_a_wrong_import_is_noticed(part, code):
    assert violations(part, code)


def test_the_package_and_its_help_need_no_torch():
    code = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None); sys.argv[1:] = ['--help']; "
        "import awq; assert awq.__version__; runpy.run_module('awq')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(command in result.stdout for command in ("quantize", "generate", "eval", "doctor", "bench"))
