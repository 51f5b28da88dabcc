"""cuDNN's attention, through torch, for the plain case in which it is the faster."""

import torch
from torch import Tensor

MIN_LENGTH = 1024
HEAD_SIZES = (64, 128)


def attend(q: Tensor, keys: Tensor, values: Tensor, sequences: int, causal: bool, scale: float | None) -> Tensor | None:
    """Attention for sequences that all have one length, or None where cuDNN is slower or can't be had."""
    if not q.is_cuda or len(q) < sequences * MIN_LENGTH or q.shape[2] not in HEAD_SIZES:
        return None
    # It was measured and tested on Hopper, where cuDNN has wgmma, and from this torch on.
    if (
        torch.cuda.get_device_capability(q.device)[0] != 9
        or torch.__version__ < "2.11"
        or torch.compiler.is_compiling()
    ):
        return None
    q, keys, values = (tensor.unflatten(0, (sequences, -1)).transpose(1, 2) for tensor in (q, keys, values))
    batched = (q, keys, values)
    if not torch.backends.cuda.can_use_cudnn_attention(
        torch.backends.cuda.SDPAParams(*batched, None, 0.0, causal, True)
    ):
        return None
    out = torch.ops.aten._scaled_dot_product_cudnn_attention(*batched, None, False, is_causal=causal, scale=scale)[0]
    return out.transpose(1, 2).flatten(0, 1)
