"""`kv_bits`, from the engine to the commands."""

import copy
import io
import json
import shutil
import sys

import pytest
import torch
from support.checkpoints import quantized_model, relative_error
from support.engines import TOLERANCE, expected_logits, left_padded, prompts_of, shrink_cache, small_model, watch_steps
from support.every_plan import gpu_dtypes
from support.tiny import save_tiny, tiny_model

from awq import AutoAWQForCausalLM
from awq.cli import main
from awq.engine import balance, cache, generation
from awq.engine.mirror.generate import MirroredEngine
from awq.engine.mirror.snapshot import Snapshot
from awq.engine.model import Decoder
from awq.errors import AWQError, InputError
from awq.evaluate import evaluate
from awq.ops import dispatch, kv

ERROR = {8: 0.03, 4: 0.4}  # of the logits; random weights suffer far more than trained ones
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
MODELS = {
    "llama": {"head_dim": 96},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 1.0, **MIXED},
    "gemma3_text": {"rope_local_base_freq": 50.0, **MIXED},
    "phi3": {"hidden_size": 128, "original_max_position_embeddings": 32, "rope_scaling": LONGROPE},
    "smollm3": {"no_rope_layers": [1, 0]},
    "glm4": {},
    "olmoe": {"clip_qkv": 0.7},
}

both_widths = pytest.mark.parametrize("bits", kv.BITS)


@pytest.fixture(autouse=True)
def _no_slow_path():
    before = dispatch.slow_calls()
    yield
    assert dispatch.slow_calls() == before


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model with heads of 32, and its quantized form."""
    source = save_tiny(tmp_path_factory.mktemp("source"), tiny_model(head_dim=32))
    quantized = tmp_path_factory.mktemp("quantized")
    quantized_model(source).save_quantized(quantized)
    return source, quantized


def generate(engine, prompts, count, **settings):
    return engine.generate(**left_padded(prompts, engine.model.device), max_new_tokens=count, **settings)


def error(model, bits, length=40):
    (text,) = prompts_of(length)
    return relative_error(
        MirroredEngine(model, kv_bits=bits).logits(text).float().cpu(), expected_logits(model, text[:1], [*text[1:], 0])
    )


def assert_greedy(engine, prompts, output, count):
    """Against the same cache, filled for each sequence alone and at once. In 16 bits, some codes may differ."""
    judge, dtype = MirroredEngine(engine.model, kv_bits=engine.kv_bits), engine.model.dtype
    slack = 4 * TOLERANCE[dtype] + (0 if dtype is torch.float32 else ERROR[engine.kv_bits])
    for prompt, answer in zip(prompts, output[:, -count:], strict=True):
        logits = judge.logits(prompt + answer.tolist())[len(prompt) - 1 : -1].float()
        assert (logits.amax(1) - logits.gather(1, answer[:, None])[:, 0] <= slack * logits.std()).all()


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_stay_near_those_of_a_plain_cache(device, model_type):
    model = small_model(device, model_type, **MODELS[model_type])
    fine, coarse = error(model, 8), error(model, 4)
    assert 1e-4 < fine < ERROR[8]
    assert 3 * fine < coarse < ERROR[4]


def test_bfloat16_and_partial_rotation(device):
    if device == "cuda" and torch.bfloat16 not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    model = small_model(device, "phi3", torch.bfloat16, partial_rotary_factor=0.75)
    assert error(model, 8) < TOLERANCE[torch.bfloat16]


def test_the_balance_takes_out_outlier_and_constant_channels(device, monkeypatch):
    """Neither change to the model alters its attention much, as channels 14, 15, 30 and 31 hardly rotate."""
    model = small_model(device, "qwen2", rope_theta=1e9, skip=("q_proj", "k_proj"))
    before = error(model, 4)
    for block in model.model.layers:
        q, k = block.self_attn.q_proj, block.self_attn.k_proj
        k.bias[15::16] += 50
        for tensor, factor in ((k.weight, 30), (k.bias, 30), (q.weight, 1 / 30), (q.bias, 1 / 30)):
            tensor[14::16] *= factor
    assert error(model, 4) < 1.2 * before
    monkeypatch.setattr(balance, "_balance", lambda ones, *_: (ones.key_mean * 0, ones.key_mean * 0 + 1))
    assert error(model, 4) > 2 * before


def test_only_channels_that_hardly_rotate_in_the_context_get_an_offset():
    def offsets(context):
        model = small_model("cpu", "qwen2", max_position_embeddings=context, rope_theta=1e4)
        model.model.layers[0].self_attn.k_proj.bias[:] = 100
        return balance.find_balances(Decoder(Snapshot(model).weights))[0][0].abs().mean(0) / 100

    short, long = offsets(128), offsets(2**20)
    assert short[0] < balance.SINK_SHARE + 0.05 and short[15] > 0.9
    assert long[15] < 0.7


def test_the_balance_knows_which_channels_turn_together():
    """GLM turns its first 16 channels, each with its neighbour: the first four fast, and the last six slowly."""
    model = small_model("cpu", "glm", rope_theta=1e4)
    model.model.layers[0].self_attn.k_proj.bias[:] = 100
    offsets = balance.find_balances(Decoder(Snapshot(model).weights))[0][0].abs().mean(0) / 100
    assert offsets[:4].max() < 0.5 and offsets[10:].min() > 0.7


def test_a_dead_head_and_a_tiny_context(device):
    model = small_model(device, skip=("k_proj",), max_position_embeddings=2)
    model.model.layers[0].self_attn.k_proj.weight[:32] = 0
    assert error(model, 8, length=2) < ERROR[8]


@both_widths
def test_a_batch_in_chunks_with_a_growing_cache_matches_each_text_alone(device, bits, monkeypatch, caplog):
    shrink_cache(monkeypatch)
    dispatch.warn_once.cache_clear()
    engine, prompts = MirroredEngine(small_model(device), kv_bits=bits), prompts_of(59, 1, 8)
    assert_greedy(engine, prompts, generate(engine, prompts, 34, prefill_chunk_size=27), 34)
    assert not caplog.messages, "the tape has no gap"


def test_a_call_sees_nothing_of_earlier_ones_or_of_the_seed(device):
    engine, (text,) = MirroredEngine(small_model(device), kv_bits=4), prompts_of(12)
    state = torch.get_rng_state()
    first = engine.logits(text)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    other = copy.copy(engine)
    generate(other, prompts_of(30, 4, seed=1), 5)
    assert torch.equal(other.logits(text), first)


def test_a_chat_goes_on_from_the_quantized_cache(device):
    engine = MirroredEngine(small_model(device), reuse_cache=True, kv_bits=4)
    text = generate(engine, prompts_of(60), 9)[0].tolist()
    for prompt in (text + prompts_of(20, seed=1)[0], [*text[:4], 1, *text[5:]]):
        assert_greedy(engine, [prompt], generate(engine, [prompt], 5), 5)


@pytest.mark.parametrize(("head_size", "bits", "ratio"), [(64, 4, 3.55), (128, 4, 3.76), (128, 8, 1.93)])
def test_the_cache_is_smaller_than_one_of_16_bits(head_size, bits, ratio):
    def allocated(bits):
        layout = cache.KVLayout(2, 3, head_size, torch.float16, bits)
        made = cache.KVCache(layout, torch.device("cpu"))
        made.resize(64)
        size = sum(part.untyped_storage().nbytes() for layer in made.layers for part in layer)
        assert size == made.slots * layout.bytes_per_slot
        return size

    assert allocated(None) / allocated(bits) == pytest.approx(ratio, abs=0.01)


def test_running_out_of_memory_gives_the_quantized_size(device, monkeypatch):
    engine = MirroredEngine(small_model(device, max_position_embeddings=2**40), kv_bits=4)
    first = generate(engine, prompts_of(5), 4)
    with monkeypatch.context() as patch:
        patch.setattr(generation, "FIRST_HEADROOM", 2**36)
        patch.setattr(generation, "FIRST_BATCH_HEADROOM", 2**36)
        with pytest.raises(AWQError, match=f"up to {2**36 * 2 * 2 * 2 * (16 + 4) / 1e9:.2f} GB"):
            generate(engine, prompts_of(5), 2**36)
    assert torch.equal(generate(engine, prompts_of(5), 4), first)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"model_type": "starcoder2"}, "starcoder2"), ({"head_dim": 40}, "not 40")]
)
def test_a_model_that_the_engine_cannot_run_is_refused(settings, reason):
    with pytest.raises(InputError, match=f"{reason}.* Leave out kv_bits"):
        MirroredEngine(small_model("cpu", **settings), kv_bits=8)


@pytest.mark.parametrize("bits", [0, 2, 16, "4", 4.0, True])
def test_other_widths_are_refused_before_loading(bits):
    with pytest.raises(InputError, match="must be 8, 4"):
        AutoAWQForCausalLM.from_quantized("./no/model", kv_bits=bits)
    with pytest.raises(InputError, match="must be 8, 4"):
        evaluate("./no/model", "./no/model", "gone.txt", kv_bits=bits)


def test_kv_bits_is_never_dropped_in_silence(folders, said):
    with pytest.raises(InputError, match="fuse_layers=False"):
        AutoAWQForCausalLM.from_quantized(folders[1], kv_bits=4, fuse_layers=False)
    model, ids = AutoAWQForCausalLM.from_quantized(folders[1], device_map="cpu", kv_bits=4), torch.tensor([[5, 6]])
    with pytest.raises(InputError, match="num_beams"):
        model.generate(ids, max_new_tokens=2, num_beams=2)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    assert said() == []
    model(ids), model(ids)
    assert ["no effect on a forward pass" in message for message in said()] == [True]
    model.model = copy.deepcopy(model.model).train()
    with pytest.raises(InputError, match="training mode"):
        model.generate(ids, max_new_tokens=2)


def test_eval_reads_the_quantized_cache(folders, text_file, capsys):
    def kl(*options):
        common = [folders[1], "--reference", folders[1], "--text", text_file, "--samples", 2, "--seq-len", 50, "--json"]
        assert main(["eval", *map(str, common), *options]) == 0
        return json.loads(capsys.readouterr().out)["kl"]

    assert kl() == 0
    assert 0 < 10 * kl("--kv-bits", "8") < kl("--kv-bits", "4") < 0.2


@pytest.mark.parametrize("command", [["generate", "--prompt", "a river"], ["chat"]], ids=["generate", "chat"])
def test_the_commands_pass_it_on(command, folders, tmp_path, monkeypatch):
    folder = shutil.copytree(folders[1], tmp_path / "chat")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    monkeypatch.setattr(sys, "stdin", io.StringIO("a river\nstone\n"))
    steps = watch_steps(monkeypatch)
    assert main([*command, str(folder), "--max-new-tokens", "3", "--kv-bits", "4"]) == 0
    assert {(runner.cache.layers[0][0].dtype, runner.cache.layers[0][0].shape[2]) for runner, _ in steps} == {
        (torch.uint8, 16)
    }
