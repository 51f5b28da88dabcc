"""A checkpoint's tensors under the model's own names. Every tensor on either side is accounted for."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.files import CONFIG
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.tensors import StoredTensor
from awq.errors import CheckpointError, InputError, is_out_of_memory
from awq.formats import COMPRESSED, PART_NAMES
from awq.formats.base import Format, Part
from awq.formats.plain import QuantizedWeight, is_sorted
from awq.hf.adapter import merged_tensors
from awq.hf.carried import carried
from awq.hf.ends import NO_ENDS, find_ends, is_plain_embedding
from awq.hf.experts import SPELLINGS, witness_layer
from awq.hf.install import install, install_ends
from awq.hf.names import Names
from awq.hf.tasks import Task, task_of
from awq.hf.tree import is_within, replace
from awq.modules.act import ScaledActivation
from awq.ops.cpu_support import trim_heap
from awq.quant.spec import Shape, WeightSpec
from awq.support.messages import listing, summary

# Constants that older transformers releases stored, and newer ones compute.
STALE_BUFFER = re.compile(r"(^|\.)(rotary_emb\.inv_freq|embeddings\.position_ids|(attn|attention)\.(masked_)?bias)$")
# What BERT and its kin keep of their pretraining, whatever head they have now. transformers ignores it.
OTHER_HEADS = re.compile(r"(^|\.)(pooler|cls|lm_head|lm_predictions|mask_predictions)\.")
DOWNS = {names[-1] for names in SPELLINGS}


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy that shares the config, which transformers changes through any of a model's modules."""
    values = [value for part in module.modules() for value in vars(part).values()]
    return copy.deepcopy(module, {id(value): value for value in values if isinstance(value, PretrainedConfig)})


class Weights:
    """Checks all names, shapes and types from the files' headers, and then reads only what is asked for.

    Nothing stays mapped or cached. `model` is a skeleton, which is left as it is.
    """

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel) -> None:
        self._name = checkpoint.name
        self._config = checkpoint.quant_config()
        self._writer = str(checkpoint.config.get("transformers_version"))
        self._files = checkpoint.tensors()
        self._model, self._dtype = model, model.dtype
        self.names = Names(model, self._files)
        self._stored = {key: self._files[disk_key] for key, disk_key in self.names.stored.items()}

        # The tensors' names alone decide which layers are quantized: tools match the config's lists in several ways.
        packed = {key.rpartition(".")[0] for key in self._stored if key.rpartition(".")[2] in PART_NAMES}
        self.layers = dict(self._find_layers(packed)) if self._config else {}
        self.specs = {name: self._spec(name) for name in self.layers}
        self._ends = ends = find_ends(model) if self.layers else NO_ENDS
        has_own = ends.head in self.layers or f"{ends.head}.weight" in self._stored
        self.tied_head = ends.head if ends.are_tied and ends.embedding in self.layers and not has_own else None
        self.scaled_activations = dict(self._find_scaled_activations()) if self._config else {}
        if self._config and not self.layers:
            raise self._error("has quantization settings, but no quantized layer")

        self._templates = model.state_dict(keep_vars=True)
        for name, layer in self.scaled_activations.items():
            scales = torch.empty(model.get_parameter(f"{layer}.weight").shape[1], dtype=self._dtype, device="meta")
            self._templates[f"{name}.scales"] = nn.Parameter(scales)
        tied = defaultdict(list)  # one tensor under several names, of which any may be stored
        for key, template in self._templates.items():
            if not self._is_quantized(key):
                tied[template].append(key)
        self._aliases = {key: keys for keys in tied.values() for key in keys}
        self._holders: dict[str, str] = {}
        self._check(checkpoint)
        self.carried = {key: self._files[key] for key in self.names.carried}
        self.carried_bytes = sum(tensor.nbytes for tensor in self.carried.values())
        if checkpoint.adapter and self._config is None:
            self._stored |= merged_tensors(checkpoint, model, self._stored)

    def keys(self, name: str = "") -> list[str]:
        """The unquantized tensors under a module. Tied ones come under their first name only, unless they differ."""
        firsts = {self._holder(key): key for key in reversed(self._aliases) if not name or is_within(key, name)}
        return list(reversed(firsts.values()))

    def read(self, key: str, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> Tensor:
        """One of the model's unquantized tensors, as stored unless `dtype` is given."""
        return self._read(self._holder(key), device, dtype)

    def read_layer(self, name: str, device: torch.device | str = "cpu") -> QuantizedWeight:
        """The weight of one of `layers`."""
        tensors = {part: self._read(f"{name}.{part}", device) for part in self._parts(name)}
        with self._blaming(name):
            return self._format.unpack(tensors, self.specs[name], self.layers[name])

    def is_ordered(self, name: str) -> bool:
        """Whether one of `layers` has activation order. GPTQ stores a table of groups even if it hasn't."""
        index = self._stored.get(f"{name}.{self._format.group_index}")
        return index is not None and not is_sorted(index.read())

    def scales(self) -> Iterator[Tensor]:
        """The scales of each of `layers`, as stored."""
        return (self._read(f"{name}.{self._format.scales}", "cpu") for name in self.layers)

    def sizes(self) -> dict[str, int]:
        """The bytes that each quantized layer and each other tensor takes once loaded; tied ones count once."""
        sizes = {keys[0]: self._templates[keys[0]].nbytes for keys in self._aliases.values()}
        return sizes | {name: sum(part.nbytes for part in self._parts(name).values()) for name in self.layers}

    def load(
        self, name: str, device: torch.device | str, dtype: torch.dtype | None = None, without: Collection[str] = ()
    ) -> Any:
        """A filled copy of the skeleton's module `name`. The submodules in `without` stay on the meta device."""
        module = copy_module(self._model.get_submodule(name))
        self.fill(module, name, lambda key: None if any(is_within(key, part) for part in without) else device, dtype)
        return module

    def fill(
        self,
        module: nn.Module,
        name: str,
        device_of: Callable[[str], torch.device | str | None],
        dtype: torch.dtype | None = None,
        as_stored: Collection[str] = (),
        mapped: bool = False,
    ) -> None:
        """Give the empty module `name` its weights, in place. `device_of` a full name is None to leave that part empty.

        `dtype` overrides the skeleton's for parameters, and the keys in `as_stored` keep the file's.
        With `mapped`, tensors that need no conversion stay views of the files.
        """
        prefix = f"{name}." if name else ""
        files: dict[Path, Tensor] | None = {} if mapped else None
        loaded: dict[tuple[str, object], Tensor] = {}

        def wanted(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key.startswith(prefix) and device_of(key) is not None]

        def load(key: str) -> None:
            template, place = self._templates[key], (self._holder(key), device_of(key))
            if place not in loaded:
                is_parameter = isinstance(template, nn.Parameter)
                target = dtype if dtype and is_parameter and template.dtype == self._dtype else template.dtype
                tensor = self._read(*place, None if key in as_stored else target, files)
                loaded[place] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            replace(module, key.removeprefix(prefix), loaded[place])

        for key, buffer in list(module.named_buffers(name, remove_duplicate=False)):
            if key not in self._templates and wanted([key]):  # computed, not stored
                replace(module, key.removeprefix(prefix), buffer.to(device_of(key)))
        for key in wanted(self.scaled_activations):
            inner = key.removeprefix(prefix)
            replace(module, inner, ScaledActivation(module.get_submodule(inner), self._templates[f"{key}.scales"]))

        # Unpacking a layer briefly takes several times its size, so the largest go first and the embeddings last.
        layers = sorted(wanted(self.layers), key=lambda layer: -math.prod(self.layers[layer]))
        biases = {f"{layer}.bias" for layer in layers} & self._aliases.keys()
        biases.update(wanted(f"{name}.{key}" for name, each in self.names.fused.items() for key in each.biases))
        for key in biases:
            load(key)
        if self._config is not None:
            install(
                module,
                [layer.removeprefix(prefix) for layer in layers],
                lambda layer: self.read_layer(prefix + layer, device_of(prefix + layer) or "cpu"),
                self._config.format,
                lambda experts: self._unstackable([prefix + layer for layer in experts]),
            )
            trim_heap()  # or the holes between the layers would add to the peak, which the embeddings make
        for key in wanted(self._aliases):
            if key not in biases:
                load(key)
        if not name:
            install_ends(module, self._ends, layers, self.tied_head is not None and self._ends.embedding in layers)

    def _unstackable(self, layers: Collection[str]) -> str | None:
        """Why these layers of a block's experts can't be stacked."""
        # compressed-tensors keeps even a table that changes nothing.
        has_table = self._format == COMPRESSED and any(COMPRESSED.group_index in self._parts(name) for name in layers)
        if has_table or any(map(self.is_ordered, layers)):
            return "have activation order"
        kinds = {
            (name.rpartition(".")[2] in DOWNS, self.specs[name].bits, self.specs[name].group_size) for name in layers
        }
        return "differ in their bits or groups" if len(kinds) > 2 else None

    def _find_layers(self, packed: set[str]) -> Iterator[tuple[str, Shape]]:
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Linear) and name in packed:
                yield name, Shape(module.out_features, module.in_features)
            elif is_plain_embedding(module) and name in packed:
                if self._format != COMPRESSED:
                    raise CheckpointError(
                        f"{self._name} has a quantized embedding, which awq reads only in {COMPRESSED.name}. "
                        "Give a checkpoint with a 16-bit one, or quantize the original model with `awq quantize`."
                    )
                yield name, Shape(*module.weight.shape)
            elif isinstance(module, Conv1D) and name in packed:
                yield name, Shape(*reversed(module.weight.shape))
            elif name in self.names.fused:
                layers = dict(self._expert_layers(name))
                if not packed.isdisjoint(layers):  # then all must be
                    yield from layers.items()

    def _expert_layers(self, module: str) -> Iterator[tuple[str, Shape]]:
        for parameter in self.names.fused[module].holders:
            views = self.names.unstacked(f"{module}.{parameter}").items()
            yield from ((name.removesuffix(".weight"), Shape(*view.shape)) for name, view in views if view.dim() == 2)

    def _find_scaled_activations(self) -> Iterator[tuple[str, str]]:
        """Each scaled activation with the layer that it feeds, which is the last one beside it."""
        for name, module in self._model.named_modules():
            if f"{name}.scales" in self._stored and not list(module.parameters()):
                parent = name.rpartition(".")[0]
                siblings = self._model.get_submodule(parent).named_children()
                if layers := [key for key, layer in siblings if isinstance(layer, nn.Linear)]:
                    yield name, f"{parent}.{layers[-1]}"

    def _is_quantized(self, key: str) -> bool:
        module, _, parameter = key.rpartition(".")
        if experts := self.names.stacked.get(key):
            return witness_layer(experts) in self.layers and parameter not in self.names.fused[experts].biases
        return parameter == "weight" and (module in self.layers or module == self.tied_head)

    def _spec(self, name: str) -> WeightSpec:
        assert self._config is not None
        stored = {part: self._stored[key].shape for part in PART_NAMES if (key := f"{name}.{part}") in self._stored}
        with self._blaming(name):
            return self._config.stored_spec(name, self.layers[name], stored)

    def _layout(self, name: str) -> dict[str, Part]:
        spec, shape = self.specs[name], self.layers[name]
        if not self._format.takes(spec, shape):
            raise self._error(f"packs {name}, whose shape {list(shape)} doesn't fit groups of {spec.group_size}")
        return self._format.layout(spec, shape)

    def _needs(self) -> Iterator[tuple[str, Part]]:
        """Every tensor that the model takes straight from the files."""
        for key, aliases in self._aliases.items():
            template = self._templates[key]
            dtype = None if template.is_floating_point() else template.dtype
            if key not in self._stored and key in self.names.conversions:
                continue
            if key not in self._stored and key in self.names.stacked:
                yield from ((name, Part(tuple(view.shape), dtype)) for name, view in self.names.unstacked(key).items())
            else:
                is_needed = key == aliases[0] and not any(map(self._is_stored, aliases))
                yield key, Part(tuple(template.shape), dtype, is_needed)
        for name in self.layers:
            yield from ((f"{name}.{suffix}", part) for suffix, part in self._layout(name).items())

    def _check(self, checkpoint: Checkpoint) -> None:
        needs, names = dict(self._needs()), self.names
        missing = [names.disk_key(key) for key, part in needs.items() if part.required and key not in self._stored]
        extra = [(key, disk_key) for key, disk_key in names.stored.items() if key not in needs]
        for key, conversion in names.conversions.items():
            if key not in self._aliases or key in self._stored:
                extra += [(key, disk_key) for _, disk_key in conversion.sources]
        extra = [keys for keys in extra if not any(map(STALE_BUFFER.search, keys))]
        kept = [*carried(checkpoint, self._model, extra)]
        if task_of(self._model) is not Task.GENERATION:
            kept += [key for _, key in extra if OTHER_HEADS.search(key)]
        names.carried = {key: self._files[key].shape for key in kept}
        unused = sorted({*names.repeated, *(key for _, key in extra if key not in names.carried)})
        if missing and unused and self._writer.startswith("5.") and transformers.__version__.startswith("4."):
            raise CheckpointError(
                f"{self._name} holds {listing(unused)}, as transformers 5 names them and {transformers.__version__} "
                "doesn't. Run `pip install -U transformers`."
            )
        if missing and unused:
            raise self._error(f"lacks the tensor {listing(missing)}, and holds {listing(unused)} instead")
        if missing:
            raise self._error(f"lacks the tensor {listing(missing)}")
        if unused:
            raise self._error(f"holds the tensor {listing(unused)}, which the model doesn't use")
        for key, part in needs.items():
            if (stored := self._stored.get(key)) and (problem := part.misfit(stored.shape, stored.dtype)):
                raise self._error(f"has {names.stored[key]} {problem}")
        for name, layer in self.layers.items():
            with self._blaming(name):
                self._format.check_shapes({part: each.shape for part, each in self._parts(name).items()}, layer)

    def _parts(self, name: str) -> dict[str, StoredTensor]:
        """The stored tensors of a quantized layer."""
        return {part: self._stored[key] for part in self._layout(name) if (key := f"{name}.{part}") in self._stored}

    @property
    def _format(self) -> Format:
        assert self._config is not None
        return self._config.format

    @contextmanager
    def _blaming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise CheckpointError(f"Can't load {self.names.disk_module(layer)} of {self._name}: {error}") from error

    def _is_stored(self, key: str) -> bool:
        return key in self._stored or key in self.names.conversions

    def _holder(self, key: str) -> str:
        """The one to read among tied names. A config may tie a head that was stored with other values."""
        if key not in self._holders:
            first = next(filter(self._is_stored, self._aliases[key]), key)
            differs = key != first and self._is_stored(key) and not torch.equal(self._raw(key), self._raw(first))
            self._holders[key] = key if differs else first
        return self._holders[key]

    def _read(self, key: str, device: Any, dtype: torch.dtype | None = None, files: Any = None) -> Tensor:
        stored = self._raw(key, files)
        tensor = stored.to(device).to(dtype or stored.dtype)
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        name = self.names.stored.get(key, key)
        # NaN and infinity both show in the extremes, which take no memory to find. A buffer may be a bound of infinity.
        extremes, template = torch.stack(torch.aminmax(tensor)), self._templates.get(key)
        is_buffer = template is not None and not isinstance(template, nn.Parameter)
        if extremes.isnan().any() or not (is_buffer or extremes.isfinite().all()):
            if stored.isfinite().all():
                raise CheckpointError(f"{name} of {self._name} overflows {dtype}. Load the model in a wider type.")
            raise self._error(f"has NaN or infinite values in {name}")
        if key.removesuffix(".scales") in self.scaled_activations and not tensor.all():
            raise self._error(f"has a zero in {name}, which is a divisor")
        return tensor

    def _raw(self, key: str, files: dict[Path, Tensor] | None = None) -> Tensor:
        if key in self._stored:
            return self._stored[key].read() if files is None else self._stored[key].mapped(files)
        if key in self.names.conversions:
            return self._converted(key)
        dtype = self._stored[next(iter(self.names.unstacked(key)))].dtype
        fused = torch.empty(self._templates[key].shape, dtype=dtype, device="cpu")
        for name, view in self.names.unstacked(key, fused).items():
            view.copy_(self._stored[name].read())
        return fused

    def _converted(self, key: str) -> Tensor:
        conversion = self.names.conversions[key]
        sources = listing(disk_key for _, disk_key in conversion.sources)
        try:
            tensor = self.names.convert(conversion, lambda disk_key: self._files[disk_key].read())[key]
        except (RuntimeError, ValueError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            raise self._error(f"has {sources}, from which transformers can't make {key} ({summary(error)})") from error
        if problem := Part(tuple(self._templates[key].shape), None).misfit(tensor.shape, tensor.dtype):
            raise self._error(f"has {sources}, which make {key} {problem}")
        return tensor

    def _error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._name} {problem}. It is damaged or doesn't match its {CONFIG}; get a new copy.")
