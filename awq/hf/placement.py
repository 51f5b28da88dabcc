"""A model split over several devices, the host and the disk.

Weights never move once loaded, since each kind of device has its own layout. Each part runs where it lies, on that
device's kernels, and only activations travel. A block on "disk" is read from the checkpoint for each call.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache, PreTrainedModel

from awq.errors import AWQError, InputError
from awq.hf.devices import CPU, DeviceLike, resolve_device
from awq.hf.tree import is_within
from awq.hf.weights import Weights, copy_module
from awq.support.memory import free_memory
from awq.support.messages import get_logger, listing
from awq.support.sizes import parse_size

logger = get_logger(__name__)

DISK = "disk"
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")  # accelerate's; all fill as few devices as they can
GPU_SHARE = 0.85  # of a GPU's free memory for weights; the rest is for the cache and activations
_FREE = -1.0  # a budget that is asked for only when it is needed, since asking takes memory on that GPU

Place = torch.device | str  # a device or DISK
DeviceMap = DeviceLike | Mapping[str, DeviceLike]
MaxMemory = Mapping[Any, int | str] | None


def first_device(device_map: DeviceMap, max_memory: MaxMemory) -> torch.device:
    """The first GPU that the request names, or else the CPU. It also checks the request."""
    if isinstance(device_map, Mapping):
        places = [_resolve(place) for place in device_map.values()]
    elif device_map is None or device_map in STRATEGIES:
        places = [resolve_device(None)] if max_memory is None else list(_budgets(max_memory))
    else:
        places = [resolve_device(device_map)]
    gpus = (place for place in places if isinstance(place, torch.device) and place.type == "cuda")
    return next(gpus, CPU)


def plan(model: PreTrainedModel, weights: Weights, device_map: DeviceMap, max_memory: MaxMemory) -> dict[str, Place]:
    """The place of each part of a skeleton, or of "" if they are all on one device."""
    parts = dict(_parts(model, ""))
    if isinstance(device_map, Mapping):
        places = _follow(model, parts, device_map)
    elif (device_map is None or device_map in STRATEGIES) and (max_memory is not None or torch.cuda.is_available()):
        places = _fit(weights, parts, _budgets(max_memory))
        if max_memory is None and (spilled := sum(str(place) == "cpu" for place in places.values())):
            logger.warning("The GPUs have no room for %d of %d parts, so those run on the CPU.", spilled, len(parts))
    else:
        return {"": first_device(device_map, None)}
    # Code reads the embedding's and the head's weights without calling them, so only blocks can stay on disk.
    places = {name: CPU if place == DISK and not parts[name] else place for name, place in places.items()}
    return places if len(set(places.values())) > 1 or DISK in places.values() else {"": next(iter(places.values()))}


def connect(model: nn.Module, weights: Weights, places: Mapping[str, Place], device: torch.device) -> None:
    """Make a filled model's parts take inputs from any device. Blocks on disk run on `device`."""
    for name, place in places.items():
        part: Any = model.get_submodule(name)
        if place == DISK:
            part.forward = functools.partial(_run_from_disk, weights, copy_module(part), name, device)
            part.register_state_dict_pre_hook(_refuse_state_dict)
        elif list(_tensors(part)):  # a tied head has none, and follows its embedding
            part.forward = functools.partial(_run_in_place, part)


def enclosing(name: str, parts: Mapping[str, object]) -> str:
    """The part that holds a module or a tensor; "" if there is none."""
    while name and name not in parts:
        name = name.rpartition(".")[0]
    return name


def _parts(module: nn.Module, name: str) -> Iterator[tuple[str, bool]]:
    """The modules that are never split, and whether each is a block."""
    for key, child in module.named_children():
        path = f"{name}.{key}".removeprefix(".")
        holds_blocks = any(isinstance(inner, nn.ModuleList) for inner in child.modules())
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if holds_blocks and not is_block and not list(child.parameters(recurse=False)):
            yield from _parts(child, path)
        elif list(_tensors(child)):
            yield path, is_block


def _resolve(place: DeviceLike) -> Place:
    return DISK if place == DISK else resolve_device(place)


def _follow(model: nn.Module, parts: Mapping[str, bool], device_map: Mapping[str, DeviceLike]) -> dict[str, Place]:
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    if unknown := [repr(name) for name in device_map if name not in modules]:
        raise InputError(f"device_map names {listing(unknown)}, which is not a module of this model.")
    places = {}
    for part in parts:
        inner = [name for name in device_map if is_within(name, part)]
        outer = [name for name in device_map if name == "" or is_within(part, name)]
        found = {_resolve(device_map[name]) for name in (*inner, *sorted(outer, key=len)[-1:])}
        if len(found) > 1:
            raise InputError(f"device_map splits {part}. Put all of it on one device.")
        if not found and list(model.get_submodule(part).parameters()):
            raise InputError(f"device_map gives no device for {part}. Add it, or a default under the name ''.")
        places[part] = found.pop() if found else first_device(device_map, None)
    return places


def _budgets(max_memory: MaxMemory) -> dict[torch.device, float]:
    """The bytes for weights on each device, in the order in which they are filled."""
    if max_memory is None:
        current = resolve_device("cuda")
        others = (torch.device("cuda", index) for index in range(torch.cuda.device_count()) if index != current.index)
        return {**dict.fromkeys((current, *others), _FREE), CPU: float("inf")}
    if not isinstance(max_memory, Mapping):
        raise InputError(f"max_memory must be a dictionary such as {{0: '10GiB', 'cpu': '30GiB'}}, not {max_memory!r}.")
    budgets = {
        resolve_device(int(key) if str(key).isdigit() else key): float(parse_size(size, f"max_memory[{key!r}]"))
        for key, size in max_memory.items()
        if key != DISK
    }
    return {
        device: budgets[device] for device in sorted(budgets, key=lambda each: each.type == "cpu") if budgets[device]
    }


def _fit(weights: Weights, parts: Mapping[str, bool], budgets: Mapping[torch.device, float]) -> dict[str, Place]:
    """The embedding and the head come first: they may be one tensor, and can't stay on disk."""
    rooms = ((device, GPU_SHARE * free_memory(device) if size == _FREE else size) for device, size in budgets.items())
    place: Place = DISK
    room, places = -1.0, {}
    sizes: Counter[str] = Counter()
    for name, size in weights.sizes().items():
        sizes[enclosing(name, parts)] += size
    for part in sorted(parts, key=parts.__getitem__):
        while sizes[part] > room:
            place, room = next(rooms, (DISK, float("inf")))
        places[part], room = place, room - sizes[part]
    return {part: places[part] for part in parts}


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _run_in_place(part: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The device is looked up for each call, so that `.to()` still works.
    device = next(_tensors(part)).device
    return _run_on(device, functools.partial(type(part).forward, part), args, kwargs)


def _run_from_disk(
    weights: Weights, empty: nn.Module, name: str, device: torch.device, *args: Any, **kwargs: Any
) -> Any:
    block = copy_module(empty)
    weights.fill(block, name, lambda _: device)
    return _run_on(device, block.forward, args, kwargs)


def _run_on(device: torch.device, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result comes back to the first input's device."""
    home = next((value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), device)
    result = function(*_moved(args, device), **{key: _moved(value, device) for key, value in kwargs.items()})
    return _moved(result, home)


def _moved(value: Any, device: torch.device) -> Any:
    """A cache or a dictionary is passed as it is, since blocks leave things in them for later ones."""
    return tree_map_only(
        Tensor, lambda tensor: tensor.to(device), value, lambda item: isinstance(item, Cache) or type(item) is dict
    )


def _refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    raise AWQError(f"{prefix.rstrip('.')} was left on disk. Load the whole model into memory, or use `awq convert`.")
