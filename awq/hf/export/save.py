"""Writing a checkpoint: all that its source held, in safetensors, under the names that the source had."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from awq.checkpoint.card import brief_card, read_card, restated
from awq.checkpoint.files import CARD, CONFIG, GENERATION_CONFIG, OVERFLOWS_FLOAT16
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.checkpoint.swap import free_name
from awq.checkpoint.writer import SHARD_BYTES, write_json, write_tensors
from awq.errors import CheckpointError
from awq.formats.config import QuantConfig
from awq.hf.export.config_file import current_config
from awq.hf.export.regroup import regrouped, stored_config
from awq.hf.export.skipped import quantized_inputs, with_skipped_layers
from awq.hf.names import Names
from awq.hf.text.tokenizer import has_tokenizer, write_tokenizer
from awq.quant.choices import DENSE
from awq.support.messages import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds beyond its source's side files."""

    config: dict[str, Any]  # for config.json, less the quantization settings
    quant_config: QuantConfig | None  # None: dense
    inputs: Mapping[str, int]  # of each quantized layer, by its name in the model
    tensors: Iterable[tuple[str, Tensor]]  # by their names on disk
    overflows_float16: bool = False

    @property
    def stored_config(self) -> QuantConfig | None:
        config = self.quant_config
        return config and stored_config(config, self.inputs)


def write_checkpoint(
    folder: Path,
    model: Any,
    names: Names,
    contents: Contents,
    side_files: SideFiles,
    shard_size: int | str = SHARD_BYTES,
) -> int:
    """Write all of a checkpoint but a new card, and return the weight files' size. `model` may be a skeleton."""
    config, tensors = dict(contents.config), contents.tensors
    if (stored := contents.stored_config) is not None:
        config["quantization_config"] = with_skipped_layers(stored, model, names, contents.inputs, side_files.shapes())
        if stored != contents.quant_config:
            tensors = regrouped(tensors, stored.spec.group_size)
    if contents.overflows_float16:
        config[OVERFLOWS_FLOAT16] = True
    side_files.copy(folder)
    write_json(folder / CONFIG, config)
    return write_tensors(folder, tensors, shard_size)


def loaded_contents(model: Any, source: Checkpoint, quant_config: QuantConfig | None) -> Contents:
    """The contents of a model that `load_model` gave, as it is now."""
    if adapted := next((name for name, module in model.named_modules() if hasattr(module, "base_layer")), None):
        raise CheckpointError(
            f"{adapted} has an adapter, which a checkpoint has no place for. Save it with `save_pretrained`. "
            "`awq convert` copies one that lies beside the weights."
        )
    repeats = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}
    tensors, dtype = model.disk_names.to_disk(tensors), model.dtype
    if dtype is torch.float32 and source.is_quantized and (narrowed := _in_stored_types(tensors, source)):
        tensors, dtype = narrowed, source.stored_dtype()
    return Contents(
        current_config(model, source, dtype),
        quant_config,
        quantized_inputs(model),
        (tensors | model.carried_tensors).items(),
    )


def write_settings(folder: Path, model: Any, source: Checkpoint, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """The generation config as it is now, and the caller's tokenizer, over the source's."""
    if generation := getattr(model, "generation_config", None):
        # Not save_pretrained, which refuses harmless settings that many published models have.
        generation.to_json_file(folder / GENERATION_CONFIG)
    if tokenizer is not None:
        write_tokenizer(folder, tokenizer, source)
    elif not has_tokenizer(source):
        logger.warning("%s has no tokenizer, so the checkpoint has none. Copy one into it to use text.", source.name)


def write_card(folder: Path, card: str) -> None:
    """Write a card in place of the source's, which describes other weights and is kept beside it."""
    if (folder / CARD).exists():
        (folder / CARD).rename(folder / free_name(CARD, "source", folder))
    (folder / CARD).write_bytes(card.encode(errors="replace"))


def adapt_card(folder: Path, contents: Contents, weight_bytes: int) -> None:
    """Have the source's card, if it has one, describe a checkpoint that was converted or saved again."""
    if (card := read_card(folder / CARD)) is None:
        return
    config = contents.stored_config
    facts = {"Format": DENSE} if config is None else config.describe()
    if card.is_sealed and config is not None:
        (folder / CARD).write_bytes(restated(card, facts, weight_bytes).encode(errors="replace"))
    else:
        write_card(folder, brief_card(card, free_name(CARD, "source", folder), facts, weight_bytes))


def _in_stored_types(tensors: dict[str, Tensor], source: Checkpoint) -> dict[str, Tensor] | None:
    """Undo the widening that a CPU runs a model with. None if a value has since changed to one that needs the width."""
    stored, usual, narrowed = source.tensors(), source.stored_dtype(), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype is torch.float32:
            narrowed[name] = tensor.to(stored[name].dtype if name in stored else usual)
            if not torch.equal(narrowed[name].float(), tensor):
                return None
    return narrowed
