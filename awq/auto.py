"""The Python interface: load, quantize, save and run a causal language model."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from awq.config import QuantConfig
from awq.engine.generate import Engine
from awq.errors import AWQError, CheckpointError, InputError
from awq.models import load, save, text
from awq.models.blocks import BlockChain, find_blocks
from awq.models.checkpoint import Checkpoint
from awq.models.devices import DeviceLike, resolve_device, resolve_dtype
from awq.models.output import Output
from awq.models.skeleton import build_skeleton
from awq.quantize import calibration, pipeline

logger = logging.getLogger(__name__)


class AutoAWQForCausalLM(nn.Module):
    """A transformers model, kept in `.model`, that can be quantized to 4 bits or was loaded that way.

    Make one with `from_pretrained` or `from_quantized`.
    """

    def __init__(self, model: PreTrainedModel, source: Checkpoint) -> None:
        super().__init__()
        self.model = model
        self._source = source
        self._config_as_loaded = model.config.to_dict()
        self._quant_config = source.quant_config()
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._engine: Engine | None = None
        self.eval()

    @classmethod
    def from_pretrained(
        cls, model_path: str | Path, torch_dtype: torch.dtype | str | None = "auto", *, device_map: DeviceLike = None
    ) -> "AutoAWQForCausalLM":
        """Load an unquantized model from a folder or a hub id.

        By default it keeps the type that it is stored in, and stays mapped from disk in host memory.
        """
        device = resolve_device("cpu" if device_map is None else device_map)
        dtype = resolve_dtype(torch_dtype)
        source = Checkpoint(model_path)
        if source.is_quantized:
            raise CheckpointError(
                f"{model_path} is already quantized. Quantize the original model instead; "
                "to run this one, use `awq generate` or from_quantized."
            )
        find_blocks(build_skeleton(source, torch.float32))  # refuse an unsupported model before downloading it
        return cls(load.load_model(source, device, dtype or "stored"), source)

    @classmethod
    def from_quantized(
        cls,
        quant_path: str | Path,
        *,
        fuse_layers: bool = True,
        device_map: DeviceLike = "auto",
        dtype: torch.dtype | str | None = None,
    ) -> "AutoAWQForCausalLM":
        """Load an AWQ GEMM checkpoint from a folder or a hub id.

        By default it runs on the GPU in 16 bits if there is one, and on the CPU in float32 if not.
        With `fuse_layers`, `generate` runs on awq's engine wherever that gives what transformers' loop would.
        """
        device = resolve_device(device_map)
        dtype = resolve_dtype(dtype)
        source = Checkpoint(quant_path)
        if not source.is_quantized:
            raise CheckpointError(f"{quant_path} is not quantized. Run `awq quantize` on it first.")
        loaded = cls(load.load_model(source, device, dtype or "fastest"), source)
        if fuse_layers:
            loaded._engine = Engine(loaded.model)
            loaded._engine.prepare()
        return loaded

    def quantize(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        quant_config: Mapping[str, Any] | None = None,
        calib_data: calibration.CalibrationData | None = None,
        *,
        max_calib_samples: int | None = None,
        max_calib_seq_len: int = 512,
        device: DeviceLike = None,
    ) -> None:
        """Quantize in place, one block at a time on `device`. If it fails or is interrupted, nothing has changed.

        `calib_data` is a text file's path, strings, or lists of token ids; with None the model writes its own.
        The tokenizer defaults to the model's, and the samples to 128 on a GPU and 32 on a CPU.
        """
        if self._quant_config is not None:
            raise InputError("This model is already quantized. Load the original with from_pretrained to start again.")
        if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"The first argument is a tokenizer, not a {type(tokenizer).__name__}. Name the others.")
        config = pipeline.plan(self.model, QuantConfig.from_user({} if quant_config is None else quant_config))
        device = resolve_device(self.device if device is None and self.device.type == "cuda" else device)
        count = calibration.DEFAULT_SAMPLES[device.type] if max_calib_samples is None else max_calib_samples
        length = text.fit_length(self.config, count, max_calib_seq_len)

        self.eval()
        get_tokenizer = cache(lambda: load.load_tokenizer(self._source) if tokenizer is None else tokenizer)
        given = (
            None if calib_data is None else calibration.from_data(self.model, get_tokenizer, calib_data, count, length)
        )
        chain = BlockChain(self.model)
        samples = given or calibration.self_written(self.model, count, length, device)
        tokens = sum(batch.numel() for batch in samples)
        logger.info("Quantizing on %s with group size %d and %d calibration tokens.", device, config.group_size, tokens)
        pipeline.quantize_blocks(chain, config, samples, device)
        self._quant_config, self._tokenizer = config, tokenizer

    def save_quantized(self, save_dir: str | Path, *, shard_size: int | str = "5GB", overwrite: bool = False) -> None:
        """Write an AWQ GEMM checkpoint with its tokenizer and generation config, whole or not at all."""
        if self._quant_config is None:
            raise AWQError("This model is not quantized yet. Call quantize() before save_quantized().")
        config = save.checkpoint_config(self.model, self._source, self._config_as_loaded, self._quant_config)
        save.save_model(self.model, config, self._source, self._tokenizer, Output(save_dir, overwrite), shard_size)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with the same arguments."""
        if self._engine is None:
            return cast(Any, self.model).generate(*args, **kwargs)
        if self._engine.model is not self.model:  # it was replaced, as by an adapter's wrapper
            self._engine = Engine(self.model)
        return self._engine.generate(*args, **kwargs)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "AutoAWQForCausalLM":
        if self._engine is not None:
            self._engine.release()  # or it would hold on to the memory that `.to()` is meant to free
        return super()._apply(fn, recurse)

    @property
    def config(self) -> PretrainedConfig:
        return self.model.config

    @property
    def device(self) -> torch.device:
        return self.model.device
