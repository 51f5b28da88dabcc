"""The plans of the matmul on mma.sync, replayed on the host for cards that the tests may never meet."""

import json
import random
import shutil
import subprocess
from collections import Counter, defaultdict
from itertools import pairwise, product
from pathlib import Path

import pytest

from awq.bench.shapes import MODELS
from awq.quant.choices import BITS

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "awq_cuda"
CARDS = {  # compute capability, SMs, KB of shared memory an SM, GB/s, GHz
    "RTX 3090": (86, 82, 100, 936, 1.70),
    "RTX 4090": (89, 128, 100, 1008, 2.52),
    "RTX 5090": (120, 170, 100, 1792, 2.41),
    "A100": (80, 108, 164, 2039, 1.41),
    "L40": (89, 142, 100, 864, 2.49),
    "T4": (75, 40, 64, 320, 1.59),
}
TOKENS = (1, 16, 24, 64, 100, 256, 1000)

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.skipif(not SOURCES.is_dir(), reason="needs the kernels' sources"),
]


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    program = tmp_path_factory.mktemp("plans") / "replay_plans"
    sources = [HERE / "replay_plans.cpp", SOURCES / "gemm" / "plan_sm80.cpp"]
    subprocess.run(["nvcc", "-std=c++17", "-cudart=none", "-I", SOURCES, "-o", program, *sources], check=True)

    def run(card, matmuls, *more):
        lines = "\n".join(" ".join(map(str, matmul)) for matmul in matmuls)
        output = subprocess.check_output([program, *map(str, CARDS[card]), *more], input=lines, text=True)
        return list(map(json.loads, output.splitlines()))

    return run


@pytest.mark.parametrize("card", CARDS)
def test_every_width_fits_the_card(plans, card):
    capability, sms, kilobytes, *_ = CARDS[card]
    matmuls = [(tokens, 4096, 2048, *packing) for tokens in TOKENS for packing in product(BITS, (32, 128))]
    found = plans(card, matmuls)
    assert len(found) == len(matmuls)
    for plan in found:
        assert plan["blocks_per_sm"] * (plan["shared_bytes"] + 1024 * (capability >= 80)) <= 1024 * kilobytes
        assert plan["blocks"] <= plan["blocks_per_sm"] * sms


@pytest.mark.parametrize("card", CARDS)
def test_no_wave_is_mostly_empty(plans, card):
    shapes = {shape for name in ("llama-3-8b", "qwen2.5-7b", "llama-3-70b") for shape in MODELS[name].matmuls()}
    matmuls, sms = (
        [(tokens, outputs, inputs, 4, 128) for tokens in TOKENS for inputs, outputs in shapes],
        CARDS[card][1],
    )
    for matmul, plan in zip(matmuls, plans(card, matmuls), strict=True):
        rounds = Counter()
        for block, _, first, end, *_ in plan["segments"]:
            rounds[block % sms] += end - first
        assert rounds.total() > 0.5 * sms * max(rounds.values()), matmul


def test_segments_cover_each_cta_tile_once_and_wait_only_for_earlier_blocks(plans):
    rng = random.Random(0)
    matmuls = [(rng.randint(1, 40), 8 * rng.randint(1, 700), 8 * rng.randint(1, 900), 4, 128) for _ in range(12)]
    found = plans("T4", matmuls, "all")
    assert sum(any(is_head for *_, is_head in plan["segments"]) for plan in found) > 100
    for plan in found:
        by_tile, by_block = defaultdict(list), defaultdict(list)
        for segment in plan["segments"]:
            by_block[segment[0]].append(segment), by_tile[segment[1]].append(segment)
        assert sorted(by_tile) == list(range(plan["tiles"]))
        for parts in by_tile.values():
            blocks, _, firsts, ends, senders, are_heads = zip(*parts, strict=True)
            assert (*firsts, plan["rounds"]) == (0, *ends)
            assert all(later == earlier + 1 for earlier, later in pairwise(blocks))
            assert are_heads == (1,) * senders[-1] + (0,) and not any(senders[:-1])
        for own in by_block.values():  # one place in the scratch serves a block, and it sends before it waits
            assert not any(is_head for *_, is_head in own[1:])
        assert max(sum(end - first for _, _, first, end, *_ in own) for own in by_block.values()) == plan["most_rounds"]
