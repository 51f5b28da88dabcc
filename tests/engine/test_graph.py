"""The GPU's way of stepping, on the CPU, with stand-ins that keep a graph's rules.

A capture changes no tensor and can't read one, and a replay repeats the same ops on the same tensors.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support.engines import answers_of, assert_greedy, engine_of, left_padded, prompts_of, shrink_cache, small_model
from support.gpt_oss import gpt_oss_model
from support.ordered_models import ordered_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from awq.engine import generation, recording, runner
from awq.engine.mirror.generate import MirroredEngine
from awq.engine.model import Decoder
from awq.engine.request import Request
from awq.ops.dispatch import warn_of_slow_path
from awq.ops.norm import rms_norm

NO_DRAFTS = {"max_new_tokens": 8, "prompt_lookup_num_tokens": 0}
OFF_LIMITS = ("_local_scalar_dense", "lift_fresh", "nonzero", "exponential_", "uniform_")


class StandInGraph(TorchDispatchMode):
    replays = 0

    def pool(self):
        return None

    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert op.overloadpacket.__name__ not in OFF_LIMITS
        if op.is_view:
            return op(*args, **kwargs)
        copied_args, copied_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = op(*copied_args, **copied_kwargs)
        if op._schema.returns[0].alias_info:
            result = kwargs.get("out", args[0])
        self.calls.append((op, args, kwargs, result))
        return result

    def replay(self):
        StandInGraph.replays += 1
        for op, args, kwargs, result in self.calls:
            for recorded, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                recorded.copy_(new)


@pytest.fixture
def use_graphs(monkeypatch):
    def idle(*_):
        return SimpleNamespace(wait_stream=idle)

    def use():
        for name in ("Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, idle)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
        monkeypatch.setattr(StandInGraph, "replays", 0)
        monkeypatch.setattr(recording, "_idle_streams", {torch.device("cpu"): []})
        monkeypatch.setattr(runner, "make_recordings", recording.Graphs)
        monkeypatch.setattr(generation, "RUNS_AHEAD_ON", ("cpu",))

    return use


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "temperature": 0.7, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2},
    ],
    ids=["greedy", "sampled", "filtered"],
)
def test_graphs_and_running_ahead_change_nothing(use_graphs, monkeypatch, settings):
    shrink_cache(monkeypatch)
    model = small_model("cpu", "gemma2", vocab_size=512, num_hidden_layers=1)

    def texts():
        torch.manual_seed(0)
        engine, inputs = (
            MirroredEngine(model),
            {**left_padded(prompts_of(56, 2), "cpu"), "max_new_tokens": 14, **settings},
        )
        free = engine.generate(**inputs).tolist()
        stops = {"eos_token_id": [free[0][57], free[1][59]]}
        return [free, *(engine.generate(**inputs, **stops, min_new_tokens=least).tolist() for least in (0, 4, 4))]

    expected = texts()
    use_graphs()
    assert texts() == expected
    assert StandInGraph.replays > 14


@pytest.mark.parametrize("model_type", ["qwen2_moe", "olmoe"])
def test_a_mixture_is_routed_anew_at_each_replay(use_graphs, model_type):
    use_graphs()
    model, prompts = small_model("cpu", model_type), prompts_of(5, 2)
    assert_greedy(model, prompts, MirroredEngine(model).generate(**left_padded(prompts, "cpu"), **NO_DRAFTS), 8)
    assert StandInGraph.replays == 6


def test_sinks_and_biased_experts_are_replayed(use_graphs):
    use_graphs()
    model, prompts = gpt_oss_model("cpu"), prompts_of(5, 2)
    assert_greedy(model, prompts, MirroredEngine(model).generate(**left_padded(prompts, "cpu"), **NO_DRAFTS), 8)
    assert StandInGraph.replays == 6


@pytest.mark.parametrize("shared", [True, False])
def test_inputs_are_reordered_at_each_replay(use_graphs, shared):
    use_graphs()
    model, prompts = ordered_model("cpu", shared), prompts_of(5, 2)
    assert_greedy(model, prompts, MirroredEngine(model).generate(**left_padded(prompts, "cpu"), **NO_DRAFTS), 8)
    assert StandInGraph.replays == 6


@pytest.mark.parametrize("scheme", [None, "w4a4"])
def test_a_quantized_cache_is_written_and_read_at_each_replay(use_graphs, scheme):
    model, inputs = small_model("cpu", scheme=scheme), {**left_padded(prompts_of(5, 2), "cpu"), **NO_DRAFTS}
    expected = MirroredEngine(model, kv_bits=4).generate(**inputs)
    use_graphs()
    assert torch.equal(MirroredEngine(model, kv_bits=4).generate(**inputs), expected)
    assert StandInGraph.replays == 6


def test_a_step_with_a_slow_op_is_not_captured(use_graphs, monkeypatch):
    use_graphs()
    monkeypatch.setattr(
        "awq.engine.model.rms_norm", lambda *inputs: warn_of_slow_path("No kernel.") or rms_norm(*inputs)
    )
    model, prompts = small_model("cpu"), prompts_of(5)
    assert_greedy(model, prompts, MirroredEngine(model).generate(**left_padded(prompts, "cpu"), max_new_tokens=6), 6)
    assert StandInGraph.replays == 0


@pytest.mark.gpu
def test_a_graph_outlives_the_others():
    model, prompts = small_model("cuda"), prompts_of(5)
    kept, dropped = MirroredEngine(model), MirroredEngine(model)
    for engine in (kept, dropped):
        engine.generate(**left_padded(prompts, "cuda"), max_new_tokens=4)
    dropped.release()
    torch.cuda.empty_cache()
    assert_greedy(model, prompts, kept.generate(**left_padded(prompts, "cuda"), max_new_tokens=6), 6)


def test_prompts_join_through_the_graphs_that_were_made_ahead(use_graphs, monkeypatch, device):
    if device == "cpu":
        use_graphs()
    monkeypatch.setattr(recording, "PROMPT_GRAPH_SIZES", (32, 64))
    model, prompts, forward = (
        small_model(device, "qwen2_moe", num_hidden_layers=1),
        prompts_of(40, 3, 32, 25, 20),
        Decoder.forward,
    )
    engine, passes = engine_of(model, cache_tokens=512, max_sequences=3, max_draft=0), []
    engine.scheduler.chunk_tokens = 50
    with generation.inference(model.device):
        engine.runner.record_graphs(3)
    monkeypatch.setattr(Decoder, "forward", lambda *arguments: passes.append(None) or forward(*arguments))
    answers = answers_of(engine, [Request(prompt, 3 + row) for row, prompt in enumerate(prompts)])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, [prompt], torch.tensor([prompt + answer]), len(answer))
    assert passes == []
