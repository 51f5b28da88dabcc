"""Reading the values of a `quantization_config`, which is untrusted JSON."""

from collections.abc import Mapping
from typing import Any, TypeVar

from awq.errors import InputError
from awq.quant.choices import PER_CHANNEL

RULE = "+:"  # starts a recipe's key for a stored rule, as it does in GPTQ's config; no layer has such a name
Choice = TypeVar("Choice")


def word(value: object) -> object:
    """A string without the differences of case and hyphens that tools disagree on. Other values pass unchanged."""
    return value.lower().replace("-", "_") if isinstance(value, str) else value


def require(key: str, value: object, *supported: object) -> None:
    if word(value) not in [word(choice) for choice in supported]:
        raise InputError(
            f"{key} is {value!r:.80}, and awq supports only {' or '.join(map(repr, supported))}. "
            "Quantize the original model with `awq quantize`."
        )


def chosen(settings: Mapping[str, Any], key: str, *supported: Choice) -> Choice:
    """One of the supported values. A setting that is absent or null has the first."""
    value = supported[0] if settings.get(key) is None else settings[key]
    require(key, value, *supported)
    return next(choice for choice in supported if word(choice) == word(value))


def section(value: object, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dictionary, not {value!r:.80}.")
    return value


def group_size(value: object) -> int:
    if value is None:
        raise InputError("The quantization settings have no group_size. Add it.")
    if type(value) is int and (value > 0 or value == PER_CHANNEL):
        return value
    raise InputError(f"The group size must be a positive whole number, or -1 per channel, not {value!r:.80}.")


def module_names(settings: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = () if settings.get(key) is None else settings[key]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{key} must be a list of module names, not {names!r:.80}.")
    return tuple(names)
