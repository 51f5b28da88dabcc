"""Imports the checkout's tools by path. Putting its root on sys.path would also put its awq before an installed one."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


load("ci", ROOT / "ci" / "__init__.py")


@pytest.fixture
def dev():
    return load("dev", ROOT / "scripts" / "dev.py")


@pytest.fixture(scope="session")
def program():
    """Finds a program beside this Python or on PATH, or skips."""

    def find(name):
        return (
            shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name) or pytest.skip(f"needs {name}")
        )

    return find
