"""`generate` on the engine: its results, its state between calls, and its failures."""

import copy
import sys
import threading
from pathlib import Path

import pytest
import torch
from support.engines import (
    Recorder,
    assert_greedy,
    left_padded,
    prompts_of,
    runner_of,
    shrink_cache,
    small_model,
    watch_steps,
)
from support.tiny import tiny_tokenizer
from transformers import GenerationConfig

from awq.engine import generation, recording
from awq.engine.mirror.generate import MirroredEngine
from awq.engine.model import Decoder
from awq.errors import AWQError, InputError
from awq.ops.kv_cache import PAGE_SLOTS
from awq.support import memory

with_experts_too = pytest.mark.parametrize("model_type", ["llama", "qwen2_moe", "olmoe"])


@pytest.fixture
def model_type():
    return "llama"


@pytest.fixture
def model(device, model_type):
    return small_model(device, model_type)


@pytest.fixture
def engine(model):
    return MirroredEngine(model)


@pytest.fixture
def small_cache(monkeypatch):
    shrink_cache(monkeypatch)


def generate(engine, prompts, count, **settings):
    return engine.generate(**left_padded(prompts, engine.model.device), max_new_tokens=count, **settings)


def check_works(engine, *lengths, count=6, seed=0):
    prompts = prompts_of(*lengths, seed=seed)
    assert_greedy(engine.model, prompts, generate(engine, prompts, count), count)


@with_experts_too
def test_a_call_sees_nothing_of_earlier_ones(engine, said):
    first = generate(engine, prompts_of(9), 8)
    for seed, lengths in enumerate([(30,), (4, 17, 1), (2, 2), (3, 1, 40)]):
        check_works(engine, *lengths, seed=seed)
    assert torch.equal(generate(engine, prompts_of(9), 8), first)
    assert said() == []


@with_experts_too
def test_a_step_is_recorded_once_and_replayed(engine, monkeypatch):
    generate(engine, prompts_of(5, 3), 3)
    passes, forward = [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda self, x, *rest: passes.append(len(x)) or forward(self, x, *rest))
    prompts = prompts_of(7, 21)
    assert_greedy(engine.model, prompts, generate(engine, prompts, 20, prompt_lookup_num_tokens=0), 20)
    assert passes == [28]


def test_only_the_latest_tapes_are_kept(monkeypatch):
    monkeypatch.setattr(recording, "KEPT_TAPE_TOKENS", 5)
    engine = MirroredEngine(small_model("cpu"))
    for batch in (1, 2, 3, 1):
        check_works(engine, *[20] * batch, count=2)
    assert [variant.tokens for variant in runner_of(engine).recordings.recorded] == [3, 1]


@pytest.mark.parametrize("lengths", [(45, 40), (42, 1, 36)])
@with_experts_too
def test_the_cache_grows_and_shrinks(engine, small_cache, lengths):
    check_works(engine, *lengths, count=40)
    assert runner_of(engine).cache.slots >= sum(lengths) + 39 * len(lengths)
    check_works(engine, 3, count=2)
    assert runner_of(engine).cache.slots == PAGE_SLOTS


def test_sampling_goes_on_unchanged_when_the_cache_grows(model, request):
    def sample():
        torch.manual_seed(0)
        return generate(MirroredEngine(model), prompts_of(45, 8), 32, do_sample=True, top_k=3, repetition_penalty=1.5)

    expected = sample()
    request.getfixturevalue("small_cache")
    assert torch.equal(sample(), expected)


def test_a_prompt_longer_than_the_first_cache_and_a_chunk(device):
    engine = MirroredEngine(small_model(device, max_position_embeddings=2048, num_hidden_layers=1))
    check_works(engine, 3)
    prompts = prompts_of(generation.MIN_PAGES * PAGE_SLOTS + 70)
    assert_greedy(engine.model, prompts, generate(engine, prompts, 3, prefill_chunk_size=300), 3)


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
def test_every_stop_token_ends_its_sequence_and_padding_follows(engine):
    prompts = prompts_of(6, 3)
    answers = generate(engine, prompts, 12)[:, 6:].tolist()
    stops = [answers[0][2], answers[1][6]]
    ends = [next(index for index, token in enumerate(answer) if token in stops) + 1 for answer in answers]
    assert ends[0] != ends[1]
    expected = [answer[:end] + [1] * (max(ends) - end) for answer, end in zip(answers, ends, strict=True)]
    streamer = Recorder()
    output = generate(engine, prompts, 50, eos_token_id=stops, pad_token_id=1, streamer=streamer)
    assert output[:, 6:].tolist() == expected
    assert torch.equal(streamer.values[0], output[:, :6].cpu())
    assert torch.stack(streamer.values[1:], dim=1).tolist() == expected
    assert streamer.ends == 1


def lengths_and_stops(free):
    """Settings of `generate`, given the tokens [2, 8 + 12] that it makes with none."""
    stop, later = free[0][9], free[1][12]
    return [
        {},
        {"max_length": 11},
        {"max_new_tokens": 1},
        {"max_new_tokens": 9, "eos_token_id": stop},
        {"max_new_tokens": 9, "eos_token_id": torch.tensor([stop, later]), "pad_token_id": 5},
        *({"max_new_tokens": 9, "eos_token_id": [stop, later], "min_new_tokens": least} for least in (1, 2, 9)),
        {"max_new_tokens": 9, "eos_token_id": stop, "min_length": 10},
        {"generation_config": GenerationConfig(max_new_tokens=4, eos_token_id=[stop, later])},
        {"max_new_tokens": 9, "use_cache": False, "logits_processor": [], "output_scores": False},
        {"max_new_tokens": 9, "max_time": 1e-9},
        {"max_new_tokens": 9, "stopping_criteria": [lambda ids, scores: ids.shape[1] > 10]},
        {"max_new_tokens": 9, "stopping_criteria": [lambda ids, scores: ids[:, -1] == stop]},
        {"max_new_tokens": 9, "stopping_criteria": [lambda ids, scores: ids[:, -1] == stop], "eos_token_id": later},
    ]


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_the_arguments_mean_what_they_do_to_transformers(said):
    model = small_model("cpu")
    engine, inputs = MirroredEngine(model), left_padded(prompts_of(8, 5), "cpu")
    free = engine.generate(**inputs, max_new_tokens=12).tolist()
    for settings in lengths_and_stops(free):
        assert engine.generate(**inputs, **settings).tolist() == model.generate(**inputs, **settings).tolist(), settings
    model.generation_config.update(max_new_tokens=7, eos_token_id=free[0][10])
    for ids in (inputs["input_ids"], inputs["input_ids"].int()):  # with no mask, the pad token marks the padding
        assert torch.equal(engine.generate(ids), model.generate(ids))
    assert said() == []


def test_stop_strings(engine, said):
    tokenizer, prompts = tiny_tokenizer(), prompts_of(7)
    free = generate(engine, prompts, 30)[0].tolist()
    letter = next(token for token in free[8:] if tokenizer.decode([token]).isalnum())
    output = generate(engine, prompts, 30, stop_strings=[tokenizer.decode([letter])], tokenizer=tokenizer)
    assert output[0].tolist() == free[: free.index(letter, 7) + 1]
    assert said() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.full((1, 128), 5)}, "128 tokens, and the model's context holds 128"),
        ({"input_ids": torch.tensor([[5, 264]])}, "264 is outside"),
        ({"input_ids": torch.tensor([[-1, 5]])}, "-1 is outside"),
        ({"input_ids": torch.tensor([5, 6])}, "tensor of token ids"),
        ({"input_ids": torch.ones(1, 2)}, "tensor of token ids"),
        ({"input_ids": torch.ones(1, 0, dtype=torch.int64)}, "tensor of token ids"),
        ({"input_ids": "text"}, "tensor of token ids"),
        ({"attention_mask": torch.ones(1, 3)}, "prompt's shape"),
        ({"max_length": 2}, "Set max_new_tokens"),
        ({"do_sample": True, "temperature": 0.0}, "do_sample=False"),
        ({"do_sample": True, "top_p": float("nan")}, "top_p must be"),
        ({"do_sample": True, "top_k": -1}, "top_k must be"),
        ({"repetition_penalty": 0.0}, "repetition_penalty must be"),
        ({"eos_token_id": "</s>"}, "an id or a list"),
        ({"stop_strings": ["a"]}, "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(engine, arguments, message):
    with pytest.raises(InputError, match=message):
        engine.generate(**{"input_ids": torch.tensor([[5, 6]]), **arguments})
    check_works(engine, 4, count=2)


@with_experts_too
def test_each_text_ends_with_the_context_as_it_would_alone(engine, said):
    prompts = prompts_of(120, 110, 115)
    output = generate(engine, prompts, 10**9)
    assert output.shape == (3, 138)
    for row, prompt in zip(output, prompts, strict=True):
        end = 120 + 128 - len(prompt)
        assert_greedy(engine.model, [prompt], row[None, 120 - len(prompt) : end], 128 - len(prompt))
        assert not row[end:].any()
    assert "context of 128" in said()[0]


@pytest.mark.parametrize("fail_at", [1, 2, 5])
@with_experts_too
def test_an_interrupted_call_leaves_the_model_working(model, fail_at):
    engine, streamer = MirroredEngine(model, reuse_cache=True), Recorder(fail_at)
    with pytest.raises(KeyboardInterrupt):
        generate(engine, prompts_of(6), 20, streamer=streamer)
    assert streamer.ends == 1
    check_works(engine, 9)


@pytest.mark.parametrize("fail_at", [1, 2, 3])
def test_an_interruption_inside_the_layers_leaves_the_model_working(engine, monkeypatch, fail_at):
    calls, logits = [], Decoder.logits

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        return logits(*arguments)

    monkeypatch.setattr(Decoder, "logits", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(engine, prompts_of(6), 20)
    check_works(engine, 9)


def test_a_cache_that_cannot_fit_is_an_error_and_the_model_still_works(device, monkeypatch):
    engine = MirroredEngine(small_model(device, max_position_embeddings=2**40))
    check_works(engine, 5)
    with monkeypatch.context() as patch:
        patch.setattr(generation, "FIRST_HEADROOM", 2**34)
        patch.setattr(generation, "FIRST_BATCH_HEADROOM", 2**34)
        with pytest.raises(AWQError, match=r"out of memory .* lower max_new_tokens") as raised:
            generate(engine, prompts_of(5), 2**34)
    assert isinstance(raised.value, torch.cuda.OutOfMemoryError)
    check_works(engine, 5)


@pytest.mark.skipif(not Path("/proc/self/cgroup").is_file(), reason="needs cgroups")
def test_a_cache_beyond_a_cgroups_limit_is_an_error(tmp_path, monkeypatch):
    def limit_to(size):
        for name in ("memory.max", "memory/memory.limit_in_bytes"):  # versions 2 and 1
            (tmp_path / name).write_text(f"{size}\n")

    (tmp_path / "memory").mkdir()
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    engine, cache_bytes = MirroredEngine(small_model("cpu")), generation.MIN_PAGES * PAGE_SLOTS * 2 * 2 * 2 * 32 * 4
    limit_to(cache_bytes - 1)
    with pytest.raises(AWQError, match="out of memory on cpu"):
        generate(engine, prompts_of(5), 3)
    limit_to(cache_bytes)
    check_works(engine, 5)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows grants only what it has")
def test_without_cgroups_the_machines_memory_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 3, "SC_PAGE_SIZE": 4096}.get)
    assert memory.host_memory() == 3 * 4096


def test_logits_that_overflow_are_an_error(engine):
    engine.model.model.norm.weight[3] = torch.inf
    with pytest.raises(AWQError, match="aren't finite"):
        generate(engine, prompts_of(4), 3)


@pytest.mark.parametrize(("reuses", "starts"), [(True, [0, 64, 64, 0]), (False, [0] * 4)])
def test_only_a_kept_cache_skips_the_pages_that_are_shared(model, monkeypatch, reuses, starts):
    engine, steps = MirroredEngine(model, reuse_cache=reuses), watch_steps(monkeypatch)
    text = generate(engine, prompts_of(60), 9)[0].tolist()
    for prompt in (text + prompts_of(20, seed=1)[0], text, [*text[:4], 1, *text[5:]]):
        assert_greedy(model, [prompt], generate(engine, [prompt], 5), 5)
    assert [piece.start for _, (piece,) in steps if piece.start < piece.sequence.prompt_length] == starts


def test_the_callers_modes_leave_no_trace(engine, device):
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16 if device == "cpu" else torch.float16):
        first = generate(engine, prompts_of(5), 6)
    assert torch.equal(generate(engine, prompts_of(5), 6), first)
    engine.model.requires_grad_(True)
    engine.model(first.clone(), labels=first.clone()).loss.backward()
    assert engine.model.model.embed_tokens.weight.grad.any()
    check_works(engine, 5)


def test_threads_take_turns(engine):
    outputs = {}

    def work(seed):
        outputs[seed] = generate(engine, prompts_of(5 + seed, seed=seed), 12)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(3):
        assert_greedy(engine.model, prompts_of(5 + seed, seed=seed), outputs[seed], 12)


@with_experts_too
def test_a_copy_is_independent(engine):
    expected = generate(engine, prompts_of(5), 6)
    twin = copy.deepcopy(engine)
    engine.model.lm_head.weight.neg_()
    assert torch.equal(generate(twin, prompts_of(5), 6), expected)


@pytest.mark.gpu
def test_another_stream_and_a_prompt_on_the_host():
    engine, prompts = MirroredEngine(small_model("cuda")), prompts_of(5, 9)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        output = engine.generate(**left_padded(prompts, "cpu"), max_new_tokens=12)
    assert output.device.type == "cpu"
    assert_greedy(engine.model, prompts, output, 12)
    check_works(engine, 5, 9)
