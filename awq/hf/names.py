"""Between a checkpoint's names for tensors and the model's own, by transformers' tables.

The model's side has one addition. Where it fuses its experts into 3-D parameters, each expert's layers are still
named, as `<experts>.<index>.gate_proj`, `.up_proj` and `.down_proj`.
"""

import copy
import importlib
import importlib.util
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from awq.formats import PART_NAMES
from awq.hf.stacking import FUSED_DOWN, FUSED_GATE_UP, UP, stacking_of

_EXPERT_LAYER = re.compile(r"(.+)\.(\d+)\.([^.]+\.weight)")
_EXPERT_MERGES = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass
class Conversion:
    """Stored tensors that transformers splits, joins or transposes into the model's."""

    converter: Any
    first_target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # the pattern that matched, and the tensor's name

    @property
    def targets(self) -> list[str]:
        first, *_ = patterns = self.converter.target_patterns
        return [self.first_target.replace(first, pattern) for pattern in patterns]


class Names:
    """The translation for one checkpoint. It remembers the checkpoint's spelling, so that the way back is exact."""

    def __init__(self, model: PreTrainedModel, stored: Iterable[str]) -> None:
        self.config = model.config
        self._templates = {key: tensor.to("meta") for key, tensor in model.state_dict().items()}
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._prefix = "" if model.base_model is model else model.base_model_prefix + "."
        self._renamings, self._converters = _tables(model)
        self.fused = {name: found for name, module in model.named_modules() if (found := stacking_of(module))}
        # The module of each fused parameter.
        self.stacked = {f"{name}.{key}": name for name, stacking in self.fused.items() for key in stacking.holders}

        self.splits_experts = any(map(_merges, self._converters))  # on disk, as transformers expects them

        self.stored: dict[str, str] = {}  # from the model's names to those on disk
        self.conversions: dict[str, Conversion] = {}  # by each of their targets
        self.repeated: list[str] = []  # names on disk whose place another tensor has taken
        self.carried: dict[str, tuple[int, ...]] = {}  # the shapes of tensors that the model lacks, by name on disk
        self._on_disk: dict[str, str] = {}  # tensors and modules, as they are written
        for key in sorted(stored, key=_natural_order):
            self._add(key)
        self._complete_experts(model)
        self._respell_fused()

    def to_disk(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors under the model's names, as a checkpoint like the source holds them. Give whole blocks."""
        result: dict[str, Tensor] = {}
        conversions: dict[str, Conversion] = {}
        reverses = [converter.reverse_transform() for converter in reversed(self._converters)]
        for key, tensor in tensors.items():
            if self.splits_experts and (parts := self.unstacked(key, tensor)) and next(iter(parts)) in self._on_disk:
                result.update({self.disk_key(name): part for name, part in parts.items()})
            elif key not in self._on_disk and not _is_part(key) and (found := _first_match(reverses, key)):
                converter, target, pattern = found
                conversions.setdefault(target, Conversion(converter, target)).sources.append((pattern, key))
            else:
                result[self.disk_key(key)] = tensor
        for conversion in conversions.values():
            if {pattern for pattern, _ in conversion.sources} == set(conversion.converter.source_patterns):
                converted = self.convert(conversion, tensors.__getitem__)
            else:  # the other parts of a joint tensor are quantized
                converted = {key: tensors[key] for _, key in conversion.sources}
            result.update({self._lookup(key): tensor for key, tensor in converted.items()})
        return result

    def disk_key(self, key: str) -> str:
        if key in self._on_disk:
            return self._on_disk[key]
        module, dot, part = key.rpartition(".")
        return self.disk_module(module) + dot + part

    def disk_module(self, name: str) -> str:
        """A module's name on disk; its own, if the tables wouldn't lead back from any other."""
        guess = self._lookup(f"{name}.weight").removesuffix(".weight")
        return guess if self._to_model(f"{guess}.qweight")[0] == f"{name}.qweight" else name

    def unstacked(self, key: str, tensor: Tensor | None = None) -> dict[str, Tensor]:
        """A fused parameter as views: each expert's weights [N, K] or biases, by name. Empty for any other tensor.

        Without its value, the views have only a shape.
        """
        if (module := self.stacked.get(key)) is None:
            return {}
        stacking = self.fused[module]
        views = stacking.views(key.removeprefix(f"{module}."), self._templates[key] if tensor is None else tensor)
        return {f"{module}.{n}.{name}": view[n] for n in range(stacking.count) for name, view in views.items()}

    def convert(self, conversion: Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(conversion.converter)
        for pattern, key in conversion.sources:
            converter.add_tensor(conversion.first_target, key, pattern, read(key))
        results = converter.convert(conversion.first_target, model=self, config=self.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def get_parameter(self, key: str) -> Tensor:
        """What transformers' conversions ask of a model."""
        return self._templates[key]

    def _add(self, key: str) -> None:
        name, spelling, matched = self._to_model(key)
        if matched is not None:
            converter, target, pattern = matched
            conversion = self.conversions.get(target) or Conversion(converter, target)
            conversion.sources.append((pattern, key))
            self.conversions.update(dict.fromkeys(conversion.targets, conversion))
        elif self.stored.setdefault(name, key) != key:
            self.repeated.append(key)
        if _is_part(key):
            name, spelling = (f"{each.rpartition('.')[0]}.weight" for each in (name, spelling))
        self._remember(name, spelling, is_tensor=matched is None or name not in self._templates)

    def _remember(self, name: str, spelling: str, is_tensor: bool = True) -> None:
        if is_tensor:
            self._on_disk.setdefault(name, spelling)
        ours, theirs = name.split("."), spelling.split(".")
        while len(ours) > 1 and len(theirs) > 1 and (ours[-1] == theirs[-1] or len(ours) == len(theirs)):
            del ours[-1], theirs[-1]
            self._on_disk.setdefault(".".join(ours), ".".join(theirs))

    def _lookup(self, name: str) -> str:
        """A name's spelling, by that of another expert or of the nearest ancestor whose spelling is known."""
        if (layer := _EXPERT_LAYER.fullmatch(name)) and layer[1] in self.fused and name not in self._on_disk:
            others = (f"{layer[1]}.{index}.{layer[3]}" for index in range(self.fused[layer[1]].count))
            if other := next(filter(None, map(self._on_disk.get, others)), None):
                return _EXPERT_LAYER.sub(rf"\1.{layer[2]}.\3", other)
        ancestor = name
        while ancestor and ancestor not in self._on_disk:
            ancestor = ancestor.rpartition(".")[0]
        return self._on_disk[ancestor] + name[len(ancestor) :] if ancestor else name

    def _to_model(self, key: str) -> tuple[str, str, tuple[Any, str, str] | None]:
        """The tensor's name after renaming, its name as awq would write it, and the converter that takes it."""
        layer, _, part = key.rpartition(".")
        name = probe = f"{layer}.weight" if _is_part(key) else key  # the tables know only dense layers
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        matched = _first_match(self._converters, name)
        if matched is not None and (expert := self._expert_layer(name, *matched)):
            name, matched = expert, None
        if matched is not None and _is_part(key):
            matched = None  # a quantized layer is stored as the model has it
        target = name if matched is None else matched[1]
        if not self._has_place(target):
            if self._has_place(probe):
                name, matched = probe, None
            elif self._has_place(self._prefix + target):  # saved from the model's trunk
                name, key = self._prefix + name, self._prefix + key
                matched = matched and (matched[0], self._prefix + target, matched[2])
        return (f"{name.removesuffix('.weight')}.{part}" if _is_part(key) else name), key, matched

    def _expert_layer(self, name: str, converter: Any, target: str, pattern: str) -> str | None:
        module, _, parameter = target.rpartition(".")
        stacking, index = self.fused.get(module) or self.fused.get(self._prefix + module), _EXPERT_LAYER.fullmatch(name)
        layers = stacking.holders.get(parameter, ()) if stacking else ()
        if not (index and _merges(converter) and len(layers) == len(converter.source_patterns)):
            return None
        return f"{module}.{index[2]}.{layers[converter.source_patterns.index(pattern)]}.weight"

    def _has_place(self, key: str) -> bool:
        module = key.rpartition(".")[0]
        is_child = module in self._modules and (module != "" or key in self._templates)
        return is_child or key.rsplit(".", 3)[0] in self.fused

    def _complete_experts(self, model: PreTrainedModel) -> None:
        """A source may be stored fused where other tools expect the family's own names for each expert."""
        keys = [f"{module}.{FUSED_DOWN}" for module in self.fused]
        if self.splits_experts and any(key in self.stored for key in keys):
            loading = importlib.import_module("transformers.core_model_loading")
            usual = loading.revert_weight_conversion(model, self._templates)
            if usual.keys().isdisjoint(keys):
                self._on_disk = Names(model, usual)._on_disk

    def _respell_fused(self) -> None:
        """A family may have its own names for the fused parameters, which a quantized source doesn't show."""
        for key in self.stacked.keys() - self._on_disk.keys():
            for renaming in self._renamings:
                if any(map(key.endswith, getattr(renaming, "target_patterns", ()))):
                    spelling, _ = renaming.reverse_transform().rename_source_key(self._lookup(key))
                    if self._to_model(spelling)[0] == key:
                        self._on_disk[key] = spelling


class _Rewrite:
    """transformers 4's table for vision-language models, with the interface of 5's."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self.table = table

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        pattern = next((pattern for pattern in self.table if re.search(pattern, key)), None)
        return (key if pattern is None else re.sub(pattern, self.table[pattern], key)), pattern


def _tables(model: PreTrainedModel) -> tuple[list[Any], list[Any]]:
    """The renamings, which all apply in turn, and the converters, of which the first to match applies."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:
        return [_Rewrite(getattr(model, "_checkpoint_conversion_mapping", {}))], []
    kinds: dict[bool, list[Any]] = defaultdict(list)
    for transform in importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model):
        kinds[hasattr(transform, "operations")].append(transform)
    return kinds[False], kinds[True]


def _first_match(converters: list[Any], key: str) -> tuple[Any, str, str] | None:
    for converter in converters:
        target, pattern = converter.rename_source_key(key)
        if pattern is not None:
            return converter, target, pattern
    return None


def _merges(converter: Any) -> bool:
    """Whether it stacks experts into one of the fused parameters."""
    operations = [type(operation).__name__ for operation in converter.operations]
    return operations in _EXPERT_MERGES and converter.target_patterns[0].endswith((FUSED_GATE_UP, UP, FUSED_DOWN))


def _is_part(key: str) -> bool:
    return key.rpartition(".")[2] in PART_NAMES


def _natural_order(key: str) -> list[tuple[int, str]]:
    """Experts are merged in the order of their numbers."""
    return [(len(piece) if piece.isdigit() else 0, piece) for piece in key.split(".")]
