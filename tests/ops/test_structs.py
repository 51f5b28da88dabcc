"""Python's declarations of the kernels' structs against the extensions' own. None of it needs a GPU."""

import struct
from typing import NamedTuple

import pytest
import torch

from awq import _native
from awq.errors import KernelError
from awq.ops import cpu_structs, cuda_structs, cuda_support
from awq.ops.cuda_structs import CudaCache, CudaNorm, CudaRotary
from awq.ops.structs import Float32, Int32, bind, fields_of, format_of

needs_cuda_extension = pytest.mark.skipif(not _native.is_built("cuda"), reason="needs the CUDA extension")


def layout(declaration):
    """The size, and each field's name, offset and format, as an extension reports them."""
    fields, before = [], ""
    for name, kind in fields_of(declaration).items():
        format, is_nested = format_of(kind), hasattr(kind, "_fields")
        fields.append((name, struct.calcsize(before + format) - struct.calcsize(format), "x" if is_nested else format))
        before += format
    return struct.calcsize(format_of(declaration)), fields


@pytest.mark.parametrize(
    ("backend", "module"), [("cpu", cpu_structs), pytest.param("cuda", cuda_structs, marks=needs_cuda_extension)]
)
def test_every_struct_is_laid_out_as_in_the_extension(backend, module):
    declared = {name: layout(kind) for name, kind in vars(module).items() if hasattr(kind, "_fields")}
    assert declared == {name: (size, fields) for name, size, fields in _native.load(backend).struct_layouts()}


class Outer(NamedTuple):
    x: torch.Tensor
    count: Int32
    cache: CudaCache
    bias: torch.Tensor | None
    scale: Float32


def test_fields_go_by_name_to_their_places():
    x, keys, launch = torch.ones(2), torch.ones(3), bind(Outer, lambda *submitted: submitted)
    values, tensors = launch(scale=0.5, bias=None, cache=CudaCache(keys, 4, 5), count=3, x=x)
    assert values == (x.data_ptr(), 3, keys.data_ptr(), 4, 5, 0, 0.5)
    assert list(map(id, tensors)) == [id(x), id(keys), id(None)]
    with pytest.raises(TypeError, match="scale"):
        launch(bias=None, cache=CudaCache(keys, 4, 5), count=3, x=x)


@needs_cuda_extension
def test_the_cuda_extension_checks_a_struct_before_it_looks_for_a_card():
    native, pack = _native.load("cuda"), struct.Struct(format_of(CudaNorm)).pack
    with pytest.raises(ValueError, match="takes 8 to 16384 features, in steps of 8, and got 12"):
        native.rms_norm(pack(0, 0, 0, 0, 0, 1, 12, 0.0, True, False), 0, 0)
    with pytest.raises(TypeError, match="has 56 bytes, not 47"):
        native.rms_norm(bytes(47), 0, 0)
    with pytest.raises(TypeError, match="too few"):
        native.rms_norm(pack(0, 0, 0, 0, 0, 1, 8, 0.0, True, False), 0)


@pytest.mark.gpu
def test_a_number_that_overflows_its_field_is_declined():
    launch = cuda_support.launcher("rotate_and_cache", CudaRotary, torch.device("cuda", 0), torch.float16)
    fields = {name: None if format_of(kind) == "P" else 2 for name, kind in fields_of(CudaRotary).items()}
    with pytest.raises(KernelError, match="no CUDA rotate_and_cache for this size"):
        launch(**fields | dict.fromkeys(("keys", "values"), CudaCache(None, 2**32, 0)))
