"""Every architecture, from a folder to generated tokens."""

import json

import pytest
import torch
from support.architectures import ARCHITECTURES, IMAGE_TOKEN, MIXTURES, VISION_LANGUAGE, build
from support.checkpoints import load, logits, read_tensors, relative_error
from support.foreign import by_transformers
from support.runs import divergence, quantize_folder, rounded_to_nearest
from support.scaling import scale_at_random, structures
from support.tiny import save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.cli import main
from awq.errors import InputError


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scaling_without_rounding_keeps_the_logits(architecture):
    model = build(architecture)
    expected, before = logits(model), {name: tensor.clone() for name, tensor in model.state_dict().items()}
    scaled = [scale_at_random(block, structure) for block, structure in structures(model)]
    assert scaled[-1] == ARCHITECTURES[architecture][1]
    assert sum(not torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items()) > sum(scaled)
    assert relative_error(logits(model), expected) < 2e-5


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantize_save_load_generate(architecture, tmp_path, device):
    original = build(architecture)
    source, out = save_tiny(tmp_path / "source", original), tmp_path / "out"
    result = quantize_folder(source, out, device, samples=32 if architecture in MIXTURES else 16)
    model = load(out, device, torch.float32 if device == "cpu" else None)
    assert divergence(model, original) < divergence(rounded_to_nearest(build(architecture)), original)

    prompt = token_ids(1, 4).to(device)
    written = model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)
    predicted = logits(model, written[:, :-1])[0, 3:].log_softmax(-1)
    predicted[:, model.model.generation_config.eos_token_id] = -torch.inf
    torch.testing.assert_close(predicted.gather(1, written[:, 4:].T.cpu())[:, 0], predicted.amax(1), rtol=0, atol=0.05)

    if device == "cpu":  # the verdict is about the model that was saved
        held_out = torch.cat(result.samples.held_out)
        assert result.evaluation.kl == pytest.approx(divergence(model, original, held_out), rel=0.02)
    assert all(name.endswith("gate") for name in result.skipped)
    assert bool(result.skipped) == (architecture in MIXTURES)

    if architecture in MIXTURES:
        check_experts(architecture, out)
    if architecture in VISION_LANGUAGE:
        check_vision(source, out, original, model)


def check_experts(architecture, out):
    tensors = read_tensors(out)
    block, layers = (
        ("block_sparse_moe", "w1 w2 w3") if architecture == "mixtral" else ("mlp", "gate_proj up_proj down_proj")
    )
    prefix = f"model.layers.1.{block}"
    assert {name for name in tensors if name.startswith(f"{prefix}.experts.")} == {
        f"{prefix}.experts.{index}.{layer}.{part}"
        for index in range(8)
        for layer in layers.split()
        for part in ("qweight", "qzeros", "scales")
    }
    assert tensors[f"{prefix}.gate.weight"].is_floating_point()
    assert (
        f"{prefix}.gate"
        in json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    )


def check_vision(source, out, original, model):
    before, after = read_tensors(source), read_tensors(out)
    tower = [name for name in before if "vision_tower" in name or "projector" in name]
    assert tower and all(torch.equal(after[name], before[name]) for name in tower)
    input_ids, image = token_ids(1, 12), torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
    input_ids[0, 1:5] = IMAGE_TOKEN

    @torch.no_grad()
    def answer(each):
        dtype = each.get_input_embeddings()(input_ids[:, :1].to(each.device)).dtype
        return each(input_ids=input_ids.to(each.device), pixel_values=image.to(each.device, dtype)).logits.float().cpu()

    dense = out.with_name("dense")
    assert main(["convert", str(out), str(dense), "--format", "dense"]) == 0
    twin = by_transformers(dense, "llava")
    assert relative_error(answer(model), answer(twin)) < (1e-5 if model.device.type == "cpu" else 0.01)
    errors = [relative_error(answer(each), answer(original)) for each in (model, rounded_to_nearest(original))]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "llava"])
def test_the_api_writes_the_weights_that_the_command_does(architecture, tmp_path, device):
    source = save_tiny(tmp_path / "source", build(architecture).to(torch.bfloat16))
    result = quantize_folder(source, tmp_path / "command", device, samples=4, effort="default")
    assert any(name.startswith("model.layers.1.") for name in result.thin_experts) == (architecture == "mixtral")
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(calib_data=token_ids(64, 32), max_calib_samples=4, max_calib_seq_len=32, device=device)
    model.save_quantized(tmp_path / "api")
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "api" / file).read_bytes() == (tmp_path / "command" / file).read_bytes()


def test_blocks_that_share_keys_are_judged_as_they_will_run(tmp_path):
    """Gemma 3n's hidden states also have a leading dimension of their own."""
    original = tiny_model(
        "gemma3n_text",
        num_hidden_layers=3,
        num_kv_shared_layers=1,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        activation_sparsity_pattern=[0.0] * 3,
        vocab_size_per_layer_input=264,
        hidden_size_per_layer_input=64,
        use_cache=False,  # with one, transformers 4 computes something else
    )
    source = save_tiny(tmp_path / "source", original)
    result = quantize_folder(source, tmp_path / "out", samples=4)
    saved = divergence(load(tmp_path / "out"), original, torch.cat(result.samples.held_out))
    assert result.evaluation.kl == pytest.approx(saved, rel=0.02)
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(calib_data=token_ids(64, 32), max_calib_samples=4, max_calib_seq_len=32, effort="fast", device="cpu")
    assert relative_error(logits(model), logits(load(tmp_path / "out"))) < 1e-5


def test_a_failure_in_a_later_block_leaves_the_model_as_it_was(source):
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.model.model.layers[1].mlp.gate_proj.weight[0] *= 1e8
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.gate_proj"):
        model.quantize(calib_data=token_ids(8, 16), max_calib_samples=2, max_calib_seq_len=16, device="cpu")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
