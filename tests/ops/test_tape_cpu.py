import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cpu_checks import assert_same
from support.cpu_engine_checks import ints
from support.matmuls import normal

from awq.errors import InputError, KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.activation import gated_activation
from awq.ops.attention import cached_attention
from awq.ops.norm import add_rms_norm, rms_norm
from awq.ops.rotary import rotate_and_cache
from awq.ops.tape import Tape

INDEX, DOUBLES = ints(1), torch.ones(2, 8, dtype=torch.float64)


class Block:
    """A decode step with every op in it."""

    def __init__(self):
        self.x, self.position, self.length = torch.zeros(1, 64), ints(0), ints(1)
        self.keys, self.values = torch.zeros(2, 300, 1, 32)
        self.weight, self.cos_sin, self.starts = normal(64), normal(300, 32), ints(0, 1)
        self.packed = w4a16.pack(QuantizedWeight.random(128, 64, 32))

    def feed(self, position):
        self.x.copy_(normal(1, 64, seed=position))
        self.position.fill_(position)
        self.length.fill_(position + 1)

    def step(self):
        qkv = w4a16.linear(rms_norm(self.x, self.weight, 1e-6), self.packed)
        q = rotate_and_cache(qkv, self.position, self.position, self.cos_sin, self.keys, self.values)
        mixed = cached_attention(q, self.keys, self.values, self.starts, self.starts[:1], self.length, 1)
        return gated_activation(add_rms_norm(mixed.flatten(1), self.x, self.weight, 1e-6), "silu")


def record(step):
    tape = Tape()
    with tape.recording():
        result = step()
    return tape, result


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_replay_is_the_step_on_new_values(mode):
    with mode():
        taped, eager = Block(), Block()
        tape, y = record(taped.step)
        assert_same(y, eager.step())
        assert tape.gap is None
        for position in range(300):
            taped.feed(position)
            eager.feed(position)
            tape.replay()
            assert_same((y, taped.x), (eager.step(), eager.x))


def test_a_tape_keeps_its_tensors():
    x, weight = normal(64, 1024), normal(1024)
    tape, y = record(lambda x=x: rms_norm(rms_norm(x, weight, 0.1), weight, 0.1))
    expected = y.clone()
    weight.data = torch.zeros(1024)
    del x
    gc.collect()
    litter = [torch.zeros(shape) for shape in [(64, 1024), (1024,)] * 8]
    y.zero_()
    tape.replay()
    assert_same(y, expected)
    assert not any(tensor.any() for tensor in litter)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x.__setitem__(0, 1.0),
        lambda x: x[0, 0].item(),
        lambda x: x[[1, 0]],
        lambda x: x[: INDEX[0]],
        lambda x: x.to(torch.bfloat16),
        lambda x: gated_activation(x.T, "silu"),  # the op has to copy it
        lambda x: gated_activation(DOUBLES, "silu"),  # no kernel takes it
    ],
)
def test_torchs_own_work_is_never_left_out_silently(step):
    x = normal(2, 8)
    tape, _ = record(lambda: step(x))
    assert "leave out torch's" in tape.gap
    with pytest.raises(KernelError, match="can't be replayed"):
        tape.replay()


def test_views_leave_no_gap():
    x = normal(2, 8)
    tape, _ = record(lambda: gated_activation(x[1:, None].flatten(1).view(-1, 4).chunk(2)[1].to(x.dtype), "silu"))
    assert tape.gap is None


def test_an_interrupted_recording_is_refused_and_can_be_repeated():
    block, tape = Block(), Tape()
    with pytest.raises(KernelError, match="Nothing has been recorded"):
        tape.replay()
    with pytest.raises(InputError, match="already recording"), tape.recording():
        record(block.step)
    with pytest.raises(KernelError, match="didn't finish"):
        tape.replay()
    with tape.recording():
        block.step()
    tape.replay()


def test_a_tape_records_its_own_thread_and_other_tapes():
    one, weight, (here, there) = torch.ones(1, 4), torch.ones(4), torch.zeros(2, 1, 4)
    inner, _ = record(lambda: add_rms_norm(one, here, weight, 0.1))
    with ThreadPoolExecutor(1) as pool:
        outer, _ = record(lambda: (inner.replay(), pool.submit(add_rms_norm, one, there, weight, 0.1).result()))
    outer.replay()
    assert_same((here, there), (3 * one, one))
