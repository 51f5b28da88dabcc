"""The Python interface: load, quantize, save and run a model. Its arguments are AutoAWQ's."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from awq.checkpoint.card import read_card
from awq.checkpoint.files import CARD, OVERFLOWS_FLOAT16
from awq.checkpoint.output import Output
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.compat.arguments import say_needless, sort_loading
from awq.compat.quant_config import read_quant_config
from awq.corpus import Corpus, Data
from awq.engine.generation import check_kv_bits
from awq.engine.mirror.generate import MirroredEngine, ending_on_error
from awq.errors import AWQError, CheckpointError, InputError
from awq.hf import load
from awq.hf.adapter import attach_adapter
from awq.hf.devices import DeviceLike, resolve_device
from awq.hf.export import save
from awq.hf.export.skipped import loaded_section
from awq.hf.placement import DeviceMap, MaxMemory
from awq.hf.skeleton import build_skeleton
from awq.hf.tasks import Task, require_generation, task_of
from awq.hf.text.tokenizer import load_tokenizer, with_chat_template
from awq.integrations.publish import Provenance
from awq.integrations.quantizer import adopt
from awq.quant.choices import GGUF, W4A16
from awq.quantize import pipeline
from awq.quantize.calibration import Samples
from awq.quantize.estimate import Estimate, estimate
from awq.quantize.job import Job
from awq.quantize.options import Options
from awq.quantize.report import verdict
from awq.quantize.report.card import model_card
from awq.quantize.report.result import Result
from awq.quantize.run.distributed import Workers
from awq.quantize.run.memory_sink import MemorySink
from awq.quantize.run.source import InMemory
from awq.quantize.trace.blocks import find_blocks
from awq.support.messages import get_logger

logger = get_logger(__name__)


class _Unpacked(NamedTuple):
    """What `pack` needs to finish an `export_compatible` run."""

    samples: Samples
    options: Options
    device: torch.device


class AutoAWQForCausalLM(nn.Module):
    """A transformers model, kept in `.model`, that can be quantized or was loaded that way.

    Make one with `from_pretrained` or `from_quantized`. Arguments that no longer matter default to None, and log a
    warning if they are given.
    """

    def __init__(self, model: PreTrainedModel, source: Checkpoint) -> None:
        super().__init__()
        self.model = model
        self._source = source
        self._quant_config = source.quant_config()
        if self._quant_config is not None:
            adopt(model, loaded_section(self._quant_config, model), Provenance(source))
            attach_adapter(model, source)
        self._side_files: SideFiles | None = None
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._result: Result | None = None
        self._unpacked: _Unpacked | None = None
        self._exports: set[Path] = set()
        self._engine: MirroredEngine | None = None
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        model_path: str | Path,
        torch_dtype: torch.dtype | str | None = "auto",
        trust_remote_code: bool = False,
        safetensors: bool | None = None,
        device_map: DeviceMap = None,
        download_kwargs: Mapping[str, Any] | None = None,
        low_cpu_mem_usage: bool | None = None,
        use_cache: bool | None = None,
        **model_init_kwargs: Any,
    ) -> "AutoAWQForCausalLM":
        """Load an unquantized model from a folder or a hub id.

        By default it keeps the type that it is stored in, and stays mapped from disk in host memory.
        """
        say_needless(safetensors=safetensors, low_cpu_mem_usage=low_cpu_mem_usage, use_cache=use_cache)
        max_memory = model_init_kwargs.pop("max_memory", None)
        hub, dtype, overrides = sort_loading(download_kwargs, torch_dtype=torch_dtype, **model_init_kwargs)
        source = Checkpoint(model_path, trust_remote_code=trust_remote_code, **hub)
        if source.is_quantized:
            raise CheckpointError(
                f"{model_path} is already quantized. Quantize the original model instead; "
                "to run this one, use `awq generate` or from_quantized."
            )
        find_blocks(build_skeleton(source, torch.float32))  # refuse an unsupported model before downloading it
        placement = "cpu" if device_map is None else device_map
        return cls(load.load_model(source, placement, dtype or "stored", max_memory=max_memory, **overrides), source)

    @classmethod
    def from_quantized(
        cls,
        quant_path: str | Path,
        quant_filename: str = "",
        max_seq_len: int | None = None,
        trust_remote_code: bool = False,
        fuse_layers: bool = True,
        use_exllama: bool | None = None,
        use_exllama_v2: bool | None = None,
        use_ipex: bool | None = None,
        batch_size: int | None = None,
        safetensors: bool | None = None,
        device_map: DeviceMap = "auto",
        max_memory: MaxMemory = None,
        offload_folder: str | Path | None = None,
        download_kwargs: Mapping[str, Any] | None = None,
        *,
        dtype: torch.dtype | str | None = None,
        kv_bits: int | None = None,
        **config_kwargs: Any,
    ) -> "AutoAWQForCausalLM":
        """Load a quantized checkpoint from a folder or a hub id.

        By default it runs on the GPU in 16 bits if there is one, and on the CPU in float32 if not.
        With `fuse_layers`, `generate` runs on awq's engine wherever that gives what transformers' loop would.
        With `kv_bits` of 8 or 4 its cache is quantized, and a model or call that the engine can't run is an error.
        """
        check_kv_bits(kv_bits)
        if kv_bits and not fuse_layers:
            raise InputError("A quantized cache needs awq's engine, which fuse_layers=False turns off. Drop one.")
        say_needless(max_seq_len=max_seq_len, batch_size=batch_size, offload_folder=offload_folder)
        say_needless(use_exllama=use_exllama, use_exllama_v2=use_exllama_v2, use_ipex=use_ipex, safetensors=safetensors)
        hub, dtype, overrides = sort_loading(download_kwargs, dtype=dtype, **config_kwargs)
        source = Checkpoint(quant_path, trust_remote_code=trust_remote_code, weights_file=quant_filename, **hub)
        if not source.is_quantized:
            raise CheckpointError(f"{quant_path} is not quantized. Run `awq quantize` on it first.")
        loaded = cls(
            load.load_model(source, device_map, dtype or "fastest", max_memory=max_memory, **overrides), source
        )
        if kv_bits:
            require_generation(loaded.model, source.name, "a quantized cache")
        if fuse_layers and task_of(loaded.model) is Task.GENERATION:
            loaded._engine = MirroredEngine(loaded.model, kv_bits=kv_bits)
        return loaded

    @staticmethod
    def dry_run(
        model_path: str | Path,
        *,
        size: str | int | None = None,
        bits: int | None = None,
        head_bits: int | None = None,
        group_size: int | None = None,
        modules_to_not_convert: Sequence[str] = (),
        effort: str = "default",
        format: str | None = None,
        scheme: str = W4A16,
        device: DeviceLike = None,
        tensor_parallel: int = 1,
    ) -> Estimate:
        """What quantizing a folder or a hub id would give and need. No weight is read or fetched."""
        *_, skipped = read_quant_config(None, bits, modules_to_not_convert, False)
        options = Options(
            scheme,
            group_size,
            skipped,
            format,
            effort,
            bits=bits,
            head_bits=head_bits,
            size=size,
            tensor_parallel=tensor_parallel,
        )
        return estimate(model_path, options, device)

    def quantize(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        quant_config: Mapping[str, Any] | None = None,
        calib_data: Data | None = None,
        split: str | None = None,
        text_column: str | None = None,
        duo_scaling: bool | None = None,
        export_compatible: bool = False,
        apply_clip: bool | None = None,
        n_parallel_calib_samples: int | None = None,
        max_calib_samples: int | None = None,
        max_calib_seq_len: int = 512,
        max_chunk_memory: int | None = None,
        quantizer_cls: None = None,
        *,
        modules_to_not_convert: list[str] | None = None,
        effort: str = "default",
        format: str | None = None,
        scheme: str = W4A16,
        device: DeviceLike = None,
        bits: int | None = None,
        head_bits: int | None = None,
        size: str | int | None = None,
        tensor_parallel: int = 1,
    ) -> None:
        """Quantize in place, one block at a time on `device`. If it fails or is interrupted, nothing has changed.

        With no `calib_data` the model writes its own. The tokenizer defaults to the model's, and the samples to 128 on
        a GPU and 32 on a CPU. With `export_compatible` the weights are scaled but stay dense, until `pack`.
        A `scheme` of "w4a8" or "w4a4" also rounds each layer's inputs; only awq loads the result.
        A `size`, such as "7GB" or "3.5bpw", chooses the `bits` of each layer and the `head_bits`.
        """
        if self._quant_config is not None:
            raise InputError("This model is already quantized. Load the original with from_pretrained to start again.")
        if isinstance(tokenizer, ProcessorMixin):  # its own files are copied from the source
            tokenizer = cast(Any, tokenizer).tokenizer
        if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"The first argument is a tokenizer, not a {type(tokenizer).__name__}. Name the others.")
        if format == GGUF:
            raise InputError(
                "A GGUF file is written from disk, not from a loaded model. Run `awq quantize MODEL OUT.gguf`."
            )
        if quantizer_cls is not None:
            raise InputError("awq can't run a quantizer_cls: it finds a model's structure itself. Leave it out.")
        say_needless(duo_scaling=duo_scaling, apply_clip=apply_clip)
        say_needless(n_parallel_calib_samples=n_parallel_calib_samples, max_chunk_memory=max_chunk_memory)
        if calib_data is None and (split or text_column):
            logger.warning("`split` and `text_column` have no effect: without calib_data, the model writes its own.")

        bits, group_size, skipped = read_quant_config(quant_config, bits, modules_to_not_convert, export_compatible)
        options = Options(
            scheme,
            group_size,
            skipped,
            format,
            effort,
            max_calib_samples,
            max_calib_seq_len,
            export_compatible,
            bits,
            head_bits,
            size,
            tensor_parallel=tensor_parallel,
        )
        device = resolve_device(self.device if device is None and self.device.type == "cuda" else device)
        self._run(tokenizer, None if calib_data is None else Corpus(calib_data, split, text_column), options, device)

    def pack(self) -> None:
        """Round a model that `quantize(export_compatible=True)` has scaled, on the same calibration samples."""
        if self._unpacked is not None:
            self._run(self._tokenizer, *self._unpacked)
        elif self._quant_config is not None:
            logger.warning("`pack` has no effect: this model is packed already.")
        else:
            raise AWQError("This model is not quantized yet. Call quantize() before pack().")

    def save_quantized(
        self,
        save_dir: str | Path,
        safetensors: bool | None = None,
        shard_size: int | str = "5GB",
        *,
        overwrite: bool = False,
    ) -> None:
        """Write the checkpoint with all of its source's other files, whole or not at all."""
        if self._quant_config is None and self._unpacked is None:
            raise AWQError("This model is not quantized yet. Call quantize() before save_quantized().")
        say_needless(safetensors=safetensors)
        folder = Path(save_dir).expanduser().resolve()
        output = Output(save_dir, overwrite, ours=folder in self._exports)  # as in AutoAWQ, `pack` supersedes them
        model, source, result = cast(Any, self.model), self._source, self._result
        contents = save.loaded_contents(model, source, self._quant_config)
        contents = replace(contents, overflows_float16=bool(result and result.past_float16))
        side_files = self._side_files or SideFiles(source, [folder])
        with output.staged() as staging:
            weight_bytes = save.write_checkpoint(staging, model, model.disk_names, contents, side_files, shard_size)
            save.write_settings(staging, model, source, self._tokenizer)
            if result is None:
                save.adapt_card(staging, contents, weight_bytes)
            else:
                card = model_card(replace(result, quantized_bytes=weight_bytes), read_card(staging / CARD))
                save.write_card(staging, card)
        self._exports = self._exports | {folder} if self._quant_config is None else self._exports - {folder}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._engine is not None and self._engine.kv_bits:
            self._engine.warn_once("`kv_bits` has no effect on a forward pass, only on `generate` and `evaluate`.")
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, max_seq_len: int | None = None, **kwargs: Any) -> Any:
        """transformers' `generate`, with the same arguments. AutoAWQ's README has `max_seq_len` for `max_length`."""
        if max_seq_len is not None:
            kwargs.setdefault("max_length", max_seq_len)
        if isinstance(assistant := kwargs.get("assistant_model"), AutoAWQForCausalLM):
            kwargs["assistant_model"] = assistant.model
        if self._engine is None:
            with ending_on_error(kwargs.get("streamer")):
                return cast(Any, self.model).generate(*args, **kwargs)
        if self._engine.model is not self.model:  # it was replaced, as by an adapter's wrapper
            self._engine = MirroredEngine(self.model, kv_bits=self._engine.kv_bits, lazy=True)
        return self._engine.generate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Any other attribute is the transformers model's, so that `pipeline` and the like take this one too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("__"):
                raise
        return getattr(self.model, name)

    def _run(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        text: Corpus | Samples | None,
        options: Options,
        device: torch.device,
    ) -> None:
        if hasattr(self.model, "hf_device_map"):
            self._gather()
        self.eval()
        source = self._source
        if not isinstance(text, Samples):  # now, so that a refusal comes before the work
            self._side_files = SideFiles(source, text.paths if text else ())
        get_tokenizer = cache(
            lambda: load_tokenizer(source) if tokenizer is None else with_chat_template(tokenizer, source)
        )
        job = Job(
            source, self.model, InMemory(self.model), options, Workers(device), cast(Any, self.model).carried_tensors
        )
        samples = text if isinstance(text, Samples) else job.draw_samples(get_tokenizer, text, job.effort.writes)
        self._result = pipeline.quantize(job, MemorySink(job, samples))
        self._tokenizer, config = tokenizer, job.plan.config
        if self._result is None:
            self._unpacked = _Unpacked(samples, replace(options, scale_only=False), device)
        else:
            self._unpacked, self._quant_config = None, config
            card = model_card(self._result, read_card(source.folder / CARD))
            adopt(self.model, loaded_section(config, self.model), Provenance(source, self._side_files, tokenizer, card))
            if self._result.past_float16:
                setattr(self.model.config, OVERFLOWS_FLOAT16, True)
            verdict.announce(self._result)

    def _gather(self) -> None:
        """Trade a model that is split over devices for one mapped from disk, which also frees the GPUs for the work."""
        logger.warning("The model is split over devices, so it is read again from %s to quantize.", self._source.name)
        whole = load.load_model(self._source, "cpu", self.model.dtype, config=self.model.config)
        whole.generation_config = self.model.generation_config
        fresh = dict(whole.named_parameters(remove_duplicate=False))
        for name, tensor in self.model.named_parameters():  # edits since loading; blocks on disk can have none
            if not tensor.is_meta and not torch.equal(tensor.cpu(), fresh[name]):
                fresh[name].data.copy_(tensor)
        self.model = whole
        gc.collect()  # a split model's parts refer to themselves

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "AutoAWQForCausalLM":
        if self._engine is not None:
            self._engine.release()  # or it would hold on to the memory that `.to()` is meant to free
        return super()._apply(fn, recurse)
