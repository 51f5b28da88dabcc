"""The kernels' arguments, as C structs with named fields.

A struct is declared as a NamedTuple with the fields of its C++ twin, in order. A field is a tensor, which stands for
its address; a bool or one of the numbers below; or another struct, which must be aligned to 8 bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_type_hints

from torch import Tensor

# Each with its character in the `struct` module.
Address = Annotated[int, "P"]
Int32 = Annotated[int, "i"]
Int64 = Annotated[int, "q"]
Float32 = Annotated[float, "f"]
Float64 = Annotated[float, "d"]

Tensors = Sequence[Tensor | None]
Fields = ParamSpec("Fields")
Result = TypeVar("Result")

_TENSORS = (Tensor, Tensor | None)
_ALIGN = "0q"  # pads to 8 bytes


def fields_of(declaration: Any) -> dict[str, Any]:
    return get_type_hints(declaration, include_extras=True)


def format_of(kind: Any) -> str:
    """The `struct` module's native format for a struct, or for the type of a field."""
    if _is_struct(kind):
        return _ALIGN + "".join(map(format_of, fields_of(kind).values())) + _ALIGN
    return "P" if kind in _TENSORS else "?" if kind is bool else get_args(kind)[1]


def bind(
    declaration: Callable[Fields, object], submit: Callable[[Sequence[float], Tensors], Result]
) -> Callable[Fields, Result]:
    """A function that takes the struct's fields by name, and calls `submit(values, tensors)`.

    `values` are what `format_of(declaration)` packs, and `tensors` those whose addresses are among them.
    """
    # Generated, as a dataclass's __init__ is: filling a NamedTuple or a ctypes.Structure by name, and then reading
    # its tensors' addresses, costs the host several times as much on each launch.
    leaves = dict(_leaves(declaration))
    tensors = [path for path, kind in leaves.items() if kind in _TENSORS]
    values = [f"0 if {path} is None else {path}.data_ptr()" if path in tensors else path for path in leaves]
    parameters, packed, held = (
        "".join(f"{item}, " for item in row) for row in (fields_of(declaration), values, tensors)
    )
    return eval(f"lambda *, {parameters}: submit(({packed}), ({held}))", {"submit": submit})


def _is_struct(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _leaves(declaration: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The path and type of each field, with those of nested structs in their place."""
    for name, kind in fields_of(declaration).items():
        if _is_struct(kind):
            yield from _leaves(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind
