import gc
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import editing_json, editing_tensors, logits
from support.foreign import by_transformers, format_and_spec, twins
from support.tiny import tiny_model, token_ids

from awq.checkpoint.reader import Checkpoint
from awq.formats import GEMM
from awq.hf.load import load_model
from awq.hf.skeleton import build_skeleton
from awq.ops.cpu_support import trim_heap
from awq.quant.choices import W4A4
from awq.quant.spec import Shape

PEAK_RESET = Path("/proc/self/clear_refs")


def load(folder):
    return load_model(Checkpoint(folder), "cpu", "fastest")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("gemma2", True), ("olmo", True)])
def test_an_embedding_and_head_left_in_16_bits_compute_in_fp32(tmp_path, model_type, tied):
    packed, dense = twins(
        tmp_path, model=tiny_model(model_type, tie_word_embeddings=tied, hidden_size=96).half().float()
    )
    with editing_tensors(packed) as tensors:
        tensors.update({key: tensor.half() for key, tensor in tensors.items() if key.endswith(".weight")})
    model, expected = load(packed), by_transformers(dense)
    assert model.dtype == torch.float32
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert model.lm_head.weight.dtype == (torch.float32 if model_type == "olmo" else torch.float16)  # it has no norms
    for input_ids in (token_ids(1, 3), token_ids(2, 20)):  # on the head's kernel, and in slabs
        torch.testing.assert_close(logits(model, input_ids), logits(expected, input_ids), rtol=1e-4, atol=1e-4)
    embedded = model.get_input_embeddings()(token_ids(1, 3)).requires_grad_()
    model(inputs_embeds=embedded).logits.sum().backward()
    assert embedded.grad.abs().sum() > 0
    assert model.bfloat16()(token_ids(1, 3)).logits.dtype == torch.bfloat16


def large_checkpoint(tmp_path, format):
    """Of about 150 MB."""
    folder, _ = twins(tmp_path, format=format, group_size=64)
    load(folder)  # imports and first calls belong to the interpreter
    with editing_json(folder / "config.json") as config:
        config.update(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, vocab_size=24_000)
    tensors, (format, spec) = {}, format_and_spec(format, 64)
    for key, template in build_skeleton(Checkpoint(folder), torch.float16).state_dict().items():
        whole = {"weight": (template.shape, None, True)}
        parts = format.layout(spec, Shape(*template.shape)) if "_proj" in key else whole
        for name, (shape, dtype, *_) in parts.items():
            shape = shape or [math.isqrt(template.shape[1])] * 2  # a transform's factor
            tensors[key.removesuffix("weight") + name] = torch.ones(shape, dtype=dtype or torch.float16)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("format", [GEMM, W4A4])
def test_loading_takes_little_more_than_the_checkpoint(tmp_path, format):
    folder = large_checkpoint(tmp_path, format)
    gc.collect()
    trim_heap()  # or loading could reuse what earlier tests freed, and pass unseen
    try:
        PEAK_RESET.write_text("5")
    except OSError:
        pytest.skip("needs Linux's count of the peak memory")
    before = resident("VmRSS")
    load(folder)
    assert (resident("VmHWM") - before) / (folder / "model.safetensors").stat().st_size < 1.3
