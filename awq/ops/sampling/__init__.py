"""Sampling on the device, with settings for each row. awq_common/sampling.h has the method."""

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.dispatch import check_floats, check_tensor, run_kernel
from awq.ops.sampling import reference
from awq.ops.sampling.rows import MASK_BITS, ROW_WORDS, SamplingInputs


def sample(logits: Tensor, inputs: SamplingInputs, out: Tensor) -> Tensor:
    """Writes a token for each row of logits [rows, vocabulary] to `out`, int32 [rows], and returns that.

    A row gives NO_TOKEN if no score is finite, or one is NaN or infinitely large.
    """
    check_floats("logits", logits, "rows, vocabulary")
    (rows, vocabulary), device, biases = logits.shape, logits.device, inputs.bias_tokens.numel()
    check_tensor("settings", inputs.settings, (rows, ROW_WORDS), torch.int32, device)
    check_tensor("text", inputs.text, (inputs.text.numel(),), torch.int32, device)
    check_tensor("pages", inputs.pages, (inputs.pages.numel(),), torch.int32, device)
    check_tensor("bias_tokens", inputs.bias_tokens, (biases,), torch.int32, device)
    check_tensor("bias_values", inputs.bias_values, (biases,), torch.float32, device)
    check_tensor("masks", inputs.masks, (inputs.masks.shape[0], -(-vocabulary // MASK_BITS)), torch.int32, device)
    check_tensor("out", out, (rows,), torch.int32, device)
    if not all(tensor.is_contiguous() for tensor in (*inputs, out)) or inputs.settings.data_ptr() % 8:
        raise InputError("The sampler's tensors must be contiguous, and its settings aligned to 8 bytes.")
    return run_kernel(reference.sample, logits.contiguous(), inputs, out) if rows else out
