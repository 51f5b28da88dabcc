"""Making and editing checkpoints in tests."""

import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import token_ids

from awq import AutoAWQForCausalLM
from awq.errors import CheckpointError

reads_pickles = pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch can't read pickles safely")


@contextmanager
def needing_from_hub(name):
    """Skips the test where the hub can't be reached, which must not stop a release."""
    try:
        yield
    except CheckpointError as error:
        if "the hub gave no model" not in str(error):
            raise
        pytest.skip(f"needs {name}, from the hub or its cache")


def quantized_model(source, quant_config=None, device="cpu"):
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(None, quant_config, token_ids(16, 64), max_calib_samples=16, max_calib_seq_len=64, device=device)
    return model


def load(folder, device="cpu", dtype=None):
    return AutoAWQForCausalLM.from_quantized(folder, device_map=device, dtype=dtype)


@torch.no_grad()
def logits(model, input_ids=None):
    input_ids = token_ids(4, 32, seed=1) if input_ids is None else input_ids
    return model(input_ids.to(model.device)).logits.float().cpu()


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def editing_tensors(folder):
    tensors = read_tensors(folder)
    yield tensors
    (folder / "model.safetensors").unlink()  # a loaded model may still map the old file
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


@contextmanager
def editing_json(path):
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content))
