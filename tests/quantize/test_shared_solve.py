"""Two workers on gloo, as threads of one process."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.architectures import build
from support.checkpoints import logits, relative_error
from support.solving import assert_same_weights, solve
from support.tiny import token_ids
from support.torch_limits import needs_gloo

from awq.errors import InputError
from awq.quantize.solve.gptq import Gptq

pytestmark = needs_gloo

SAMPLES = token_ids(72, 32).split(8)


def together(folder, model, shares, **settings):
    def work(rank):
        store = dist.FileStore(str(folder / "store"), 2)  # torch has no HashStore on Windows
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=120)
        return solve(model, samples=shares[rank], group=dist.ProcessGroupGloo(store, rank, 2, options), **settings)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(work, rank) for rank in range(2)]


@pytest.mark.parametrize(
    ("architecture", "settings", "shares"),
    [
        ("llama", {"effort": "best"}, (SAMPLES[::2], SAMPLES[1::2])),
        ("llama", {"effort": "best", "scheme": "w4a4"}, (SAMPLES[::2], SAMPLES[1::2])),
        ("llama", {"effort": "fast", "scheme": "w4a8"}, (SAMPLES, [])),
        ("qwen2_moe", {"effort": "default"}, (SAMPLES[::2], SAMPLES[1::2])),
        ("qwen2_moe", {"effort": "fast"}, (SAMPLES, [])),
    ],
)
def test_workers_end_with_the_same_block_and_as_good_a_one_as_alone(architecture, settings, shares, tmp_path):
    model = build(architecture, num_hidden_layers=1)
    first, second = (future.result() for future in together(tmp_path, model, shares, **settings))
    assert_same_weights(first.model, second.model)
    assert first.blocks[0].errors == second.blocks[0].errors
    alone = solve(model, samples=SAMPLES, **settings)
    assert first.blocks[0].thin_experts == second.blocks[0].thin_experts == alone.blocks[0].thin_experts
    errors = [relative_error(logits(each.model), logits(model)) for each in (first, alone)]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_each_worker_rounds_half_of_the_rows(monkeypatch, tmp_path):
    rows, round_rows = [], Gptq.__call__
    monkeypatch.setattr(Gptq, "__call__", lambda *args: (rows.append(args[1].shape[1]), round_rows(*args))[1])
    for future in together(tmp_path, build("llama", num_hidden_layers=1), (SAMPLES[:1], SAMPLES[1:2]), effort="fast"):
        future.result()
    assert rows == [64, 64, 32, 32, 128, 128, 32, 32]


def test_both_workers_learn_what_one_finds_past_float16(tmp_path):
    model = build("llama", num_hidden_layers=1).requires_grad_(False)
    model.model.embed_tokens.weight[260] *= 1e8
    for future in together(tmp_path, model, ([SAMPLES[0] % 260], [torch.full((1, 4), 260)])):
        assert future.result().blocks[0].past_float16 == ["mlp.down_proj"]


def test_an_overflow_on_one_worker_stops_both(tmp_path):
    model = build("llama", num_hidden_layers=1).requires_grad_(False)
    model.model.embed_tokens.weight[260] = torch.inf
    for future in together(tmp_path, model, (SAMPLES[:1], [torch.full((1, 4), 260)])):
        with pytest.raises(InputError, match=r"q_proj\. Its inputs are NaN"):
            future.result()
