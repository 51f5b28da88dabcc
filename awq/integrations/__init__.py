"""Joins awq to transformers and peft, whenever each is imported. Neither has an entry point to register with.

Importing them here would cost seconds, so this module waits for them, and uses the standard library alone.
"""

import importlib
import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Another library's module, and the one of ours whose `install()` runs as soon as that has been imported.
INTEGRATIONS = {
    "transformers.modeling_utils": "awq.integrations.transformers",
    "peft.tuners.lora.model": "awq.integrations.peft",
}


def watch() -> None:
    if any(name not in sys.modules for name in INTEGRATIONS):
        sys.meta_path.insert(0, _Finder())
    for name in [name for name in INTEGRATIONS if name in sys.modules]:
        _integrate(name)


def _integrate(name: str) -> None:
    try:
        importlib.import_module(INTEGRATIONS[name]).install()
    except Exception as error:  # a release that has changed its insides must still import, for all other models
        library = name.partition(".")[0]
        logging.getLogger(__name__).warning("This %s can't use awq's models (%r). Upgrade awq.", library, error)


class _Finder:
    """Finds nothing itself: it passes on what the finders after it find, with a loader that reports back."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in INTEGRATIONS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        _integrate(module.__name__)
