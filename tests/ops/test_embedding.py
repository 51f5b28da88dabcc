import pytest
import torch
from support.torch_limits import needs_compile

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.embedding import gather, reference
from awq.quant.choices import BITS


@pytest.mark.parametrize("bits", BITS)
def test_every_row_is_the_weights_own(device, bits, dtype):
    for outputs, inputs, group_size in [(70, 384, 128), (33, 192, 64), (5, 96, 32), (40, 200, 200)]:
        weight = QuantizedWeight.random(outputs, inputs, group_size, device, bits=bits)
        rows = torch.arange(outputs, device=device, dtype=torch.int32).flip(0)[None]
        assert torch.equal(gather(rows, w4a16.pack(weight), dtype), weight.dequantize(dtype).flip(0)[None])


def test_an_unknown_row_is_nan_as_in_the_reference(device, dtype):
    packed = w4a16.pack(QuantizedWeight.random(20, 64, 32, device, bits=3))
    rows = torch.tensor([-1, 19, 20, 2**33], device=device)
    found = gather(rows, packed, dtype)
    assert found.isnan().all(1).tolist() == [True, False, True, True]
    torch.testing.assert_close(found, reference.gather(rows, packed, dtype), rtol=0, atol=0, equal_nan=True)


def test_no_rows_and_wrong_arguments():
    packed = w4a16.pack(QuantizedWeight.random(20, 64, 32))
    assert gather(torch.zeros(0, 3, dtype=torch.int64), packed, torch.float32).shape == (0, 3, 64)
    with pytest.raises(InputError, match="int32 or int64"):
        gather(torch.zeros(3), packed, torch.float32)
    with pytest.raises(InputError, match="wasn't packed"):
        gather(torch.tensor([1]), packed._replace(words=packed.words[:-4]), torch.float32)


@needs_compile
def test_it_compiles_into_one_graph():
    weight, rows = QuantizedWeight.random(20, 64, 32, bits=5), torch.tensor([3, 1])
    packed = w4a16.pack(weight)
    compiled = torch.compile(lambda rows: gather(rows, packed, torch.float32), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(rows), weight.dequantize()[rows])
