import random

import pytest
import torch
from support.matmuls import assert_same_weight

from awq.errors import InputError
from awq.formats import GEMM
from awq.formats.plain import QuantizedWeight
from awq.quant.spec import WeightSpec


def test_the_order_of_nibbles():
    q = torch.tensor([1, 2, 3, 4, 5, 6, 7, 0], dtype=torch.uint8)[:, None]
    tensors = GEMM.pack(QuantizedWeight(q, q, torch.ones(8, 1)))
    assert tensors["qweight"].tolist() == tensors["qzeros"].tolist() == [[0x06427531]]


def test_packing_loses_nothing(device):
    rng = random.Random(0)
    for seed in range(30):
        outputs, groups, size = 8 * rng.randint(1, 9), rng.randint(1, 5), rng.choice([1, 7, 32, 128])
        weight = QuantizedWeight.random(outputs, groups * size, size, device, seed)
        tensors = GEMM.pack(weight)
        shapes = [(groups * size, outputs // 8), (groups, outputs // 8), (groups, outputs)]
        assert [(tensor.shape, tensor.is_contiguous()) for tensor in tensors.values()] == [(s, True) for s in shapes]
        assert_same_weight(GEMM.unpack(tensors, weight.spec), weight)


@pytest.mark.parametrize("name", ["qweight", "qzeros", "scales"])
@pytest.mark.parametrize("damage", [lambda t: t[:-1], lambda t: t[:, :-1], torch.flatten, torch.Tensor.long])
def test_a_misshapen_tensor_is_refused(name, damage):
    tensors = GEMM.pack(QuantizedWeight.random(16, 96, 32))
    with pytest.raises(InputError, match=r"^(It has|Its) "):
        GEMM.unpack(tensors | {name: damage(tensors[name])}, WeightSpec(32))


def test_outputs_must_fill_whole_words():
    with pytest.raises(InputError, match="multiple of 8 outputs"):
        GEMM.pack(QuantizedWeight.random(12, 32, 32))
