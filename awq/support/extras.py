"""The libraries that only some kinds of file need."""

import importlib
from typing import Any

from awq.errors import InputError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("PIL", "pillow")
        raise InputError(f"{purpose} needs the package {package}. Run `pip install {package}`.") from error
