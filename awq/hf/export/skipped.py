"""The `quantization_config` of a checkpoint that is being written.

Other tools build every linear layer quantized unless the config lists it, and each matches its own names against the
list: vLLM those on disk, and transformers the model's. So the list has both.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from awq.formats import COMPRESSED, PART_NAMES
from awq.formats.compressed import EMBEDDING
from awq.formats.config import QuantConfig
from awq.formats.gptq import GptqFormat
from awq.formats.gptq_layers import GptqLayers
from awq.hf.names import Names
from awq.modules.embedding import TiedHead
from awq.modules.packed import Form, PackedModule
from awq.quant.choices import PER_CHANNEL
from awq.quant.spec import Recipe, WeightSpec

Shapes = Mapping[str, tuple[int, ...]]
_EXPERTS = re.compile(r"(.*\.experts)\.")


def with_skipped_layers(
    config: QuantConfig, model: PreTrainedModel, names: Names, quantized: Collection[str], beside: Shapes | None = None
) -> dict[str, Any]:
    """The section, listing the layers that are not in `quantized`, and those of the tensors `beside` the model's."""
    holders = {name.rsplit(".", depth)[0] for name in quantized for depth in range(name.count(".") + 1)}
    is_awq = config.format != COMPRESSED
    skipped = list(_skipped_modules(model, names, holders, is_awq))
    listed = dict.fromkeys(spelling for name in skipped for spelling in (names.disk_module(name), name))
    listed |= dict.fromkeys(_carried_modules({**names.carried, **(beside or {})}, is_awq))
    if isinstance(config.format, GptqLayers):
        return _gptq_section(config, tuple(listed), model, names, quantized)
    if not listed and not config.spec.input_bits and not config.recipe.overrides:
        # Given none, vLLM leaves dense the parent of every float tensor, and all in it: a whole mixer for its `A_log`.
        ends = (model.get_output_embeddings(), model.get_input_embeddings())
        unquantized = (name for end in ends for name, module in model.named_modules() if module is end)
        listed[next(name for name in unquantized if name not in holders)] = None
    if not is_awq:  # inside a vision tower, names differ between tools and releases
        towers = [name for name, module in model.named_modules() if isinstance(module, PreTrainedModel) and name]
        outermost = [name for name in towers if name not in holders and name.rpartition(".")[0] in {"", *holders}]
        listed |= dict.fromkeys(rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}\..*" for name in outermost)
    overrides = dict(_targets(config.recipe, model, names, quantized))
    return config.format.write_config(replace(config.recipe, skipped=tuple(listed), overrides=overrides))


def loaded_section(config: QuantConfig, model: Any) -> dict[str, Any]:
    """The section for a model that `load_model` gave."""
    return with_skipped_layers(config, model, model.disk_names, quantized_inputs(model))


def quantized_inputs(model: nn.Module) -> dict[str, int]:
    """The number of inputs of each of a loaded model's quantized layers."""
    return {name: shape.inputs for name, (_, shape) in _loaded_layers(model)}


def _loaded_layers(model: nn.Module) -> Iterator[tuple[str, Form]]:
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            yield from ((f"{name}.{layer}".rstrip("."), form) for layer, form in module._stored_layers().items())


def _gptq_section(
    config: QuantConfig, skipped: tuple[str, ...], model: PreTrainedModel, names: Names, quantized: Collection[str]
) -> dict[str, Any]:
    """A loaded layer is saved as it is held, so it gets a rule of its own if that may not be how it was stored."""
    specs = dict(config.recipe.overrides)
    for name, (spec, shape) in _loaded_layers(model):
        if config.may_change(shape):
            size = PER_CHANNEL if spec.group_size == shape.inputs else spec.group_size
            specs[name] = replace(spec, group_size=size, activation_order=config.spec.activation_order)
    overrides = dict(_spelled(specs, names, quantized))
    section = config.format.write_config(replace(config.recipe, skipped=skipped, overrides=overrides))
    has_head = _name_of(model.get_output_embeddings(), model) in quantized
    return {**section, "lm_head": has_head} if isinstance(config.format, GptqFormat) else section


def _spelled(
    specs: Mapping[str, WeightSpec], names: Names, quantized: Collection[str]
) -> Iterator[tuple[str, WeightSpec]]:
    """The specs under both names. A module of experts stands for its layers if all have the same, as vLLM needs."""
    modules = defaultdict(list)
    for name in quantized:
        if experts := _EXPERTS.match(name):
            modules[experts[1]].append(name)
    alike = (module for module, layers in modules.items() if len({specs.get(name) for name in layers}) == 1)
    holders = {name: module for module in alike for name in modules[module]}
    for name, spec in {holders.get(name, name): spec for name, spec in specs.items()}.items():
        is_known = name in quantized or name in modules
        yield from ((spelling, spec) for spelling in ((names.disk_module(name), name) if is_known else (name,)))


def _targets(
    recipe: Recipe, model: PreTrainedModel, names: Names, quantized: Collection[str]
) -> Iterator[tuple[str, WeightSpec]]:
    """The recipe's overrides, in all the spellings that other tools look for."""
    embedding = _embedding_name(model) if recipe.overrides else None
    for name, spec in _spelled(recipe.overrides, names, quantized):
        yield (_all_within(name) if name.endswith(".experts") and not name.startswith("re:") else name), spec
        if name == embedding:  # vLLM gives most models' embeddings no name
            yield EMBEDDING, spec


def _embedding_name(model: PreTrainedModel) -> str | None:
    return _name_of(model.get_input_embeddings(), model)


def _name_of(wanted: nn.Module | None, model: nn.Module) -> str | None:
    return next((name for name, module in model.named_modules() if module is wanted), None)


def _all_within(module: str) -> str:
    return rf"re:{re.escape(module)}\..*"


def _skipped_modules(model: PreTrainedModel, names: Names, holders: set[str], is_awq: bool) -> Iterator[str]:
    """vLLM asks AWQ's list about a module of experts, and compressed-tensors' list about each expert's layers."""
    head, lists_embeddings = model.get_output_embeddings(), _embedding_name(model) in holders
    for name, module in model.named_modules():
        if name in holders:
            continue
        weight = module._parameters.get("weight")
        if name.endswith(".experts") and is_awq:
            yield name
        elif name in names.fused:
            stacking = names.fused[name]
            yield from (f"{name}.{index}.{layer}" for index in range(stacking.count) for layer in stacking.layers)
        elif module is head and is_awq:  # AWQ's readers skip the head by themselves
            continue
        elif isinstance(module, nn.Embedding):
            yield from [name] if lists_embeddings else ()
        elif isinstance(module, TiedHead) or (weight is not None and weight.dim() == 2):  # routers too
            yield name


def _carried_modules(shapes: Shapes, is_awq: bool) -> Iterator[str]:
    for key, shape in shapes.items():
        module, _, parameter = key.rpartition(".")
        if len(shape) < 2 or parameter in PART_NAMES:
            continue
        if not (experts := _EXPERTS.match(key)):
            yield module or key
        elif is_awq:
            yield experts[1]
        else:
            yield _all_within(experts[1])
