import warnings

import pytest
import torch
from support.checkpoints import load, logits, relative_error
from support.foreign import twins
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model, token_ids
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, pipeline

from awq.cli import main
from awq.errors import InputError
from awq.ops import dispatch

peft = pytest.importorskip("peft")


def adapted(base, **settings):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Unsupported layer type")
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, **settings))


def train(model, steps=8):
    batch = token_ids(2, 16).to(model.device)
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3), []
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(input_ids=batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
    model.eval()
    return [loss.item() for loss in losses]


def gradients(model):
    train(model, steps=1)
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.fixture(scope="module")
def dense(quantized, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    assert main(["convert", str(quantized), str(folder), "--format", "dense"]) == 0
    return folder


@pytest.fixture(scope="module")
def adapter(quantized, tmp_path_factory):
    """A trained adapter's folder, and the logits that it gives."""
    model, folder = adapted(load(quantized).model, target_modules="all-linear"), tmp_path_factory.mktemp("adapter")
    train(model)
    model.save_pretrained(folder)
    return folder, logits(model)


def test_an_adapter_trains_saves_loads_and_generates(quantized, device, tmp_path):
    slow_calls, prompt = dispatch.slow_calls(), token_ids(1, 5).to(device)
    model = adapted(load(quantized, device).model, target_modules="all-linear")
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * 14
    before, losses = logits(model), train(model)
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path)

    loaded = load(quantized, device)
    plain_text = loaded.generate(prompt, max_new_tokens=8)
    loaded.model = peft.PeftModel.from_pretrained(loaded.model, tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    text = loaded.generate(input_ids=prompt, max_new_tokens=8)
    assert torch.equal(text, model.generate(input_ids=prompt, max_new_tokens=8)) and not torch.equal(text, plain_text)
    assert torch.equal(logits(model.unload()), before)
    assert dispatch.slow_calls() == slow_calls


def test_an_adapter_trains_through_rounded_inputs(device, tmp_path):
    model = adapted(load(twins(tmp_path, format="w4a4")[0], device).model, target_modules="all-linear")
    before, losses = logits(model), train(model)
    assert losses[-1] < 0.9 * losses[0]
    assert all(grad.any() for grad in gradients(model).values())  # the first block's come through all the others
    assert torch.equal(logits(model.unload()), before)


def test_an_adapter_trains_on_mixed_widths_with_quantized_ends(device, tmp_path):
    slow_calls, source = dispatch.slow_calls(), save_tiny(tmp_path / "source", tiny_model(tie_word_embeddings=True))
    quantize_folder(source, tmp_path / "out", samples=1, size="6bpw")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "out", device_map=device)
    model = adapted(peft.prepare_model_for_kbit_training(base), target_modules="all-linear")
    with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda", cache_enabled=False):  # peft has made it fp32
        before, losses = logits(model), train(model)
        assert losses[-1] < 0.8 * losses[0] and len(gradients(model)) == 2 * 14
        assert torch.equal(logits(model.unload()), before) and dispatch.slow_calls() == slow_calls
    with pytest.raises(InputError, match="modules_to_save names a module that is quantized"):
        adapted(load(tmp_path / "out").model, modules_to_save=["lm_head"])


def test_all_linear_leaves_the_head_alone_through_awqs_wrapper_too(quantized):
    names = [name for name, _ in adapted(load(quantized), target_modules="all-linear").named_modules()]
    assert sum(name.endswith(".lora_A") for name in names) == 14
    assert not any("lm_head.lora" in name for name in names)


def test_the_engine_does_not_skip_an_adapter_that_was_added_in_place(quantized, adapter):
    loaded, prompt = load(quantized), token_ids(1, 5)
    loaded.generate(prompt, max_new_tokens=2)
    wrapper = peft.PeftModel.from_pretrained(loaded.model, adapter[0])
    assert torch.equal(loaded.generate(prompt, max_new_tokens=8), wrapper.generate(input_ids=prompt, max_new_tokens=8))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_are_a_dense_models_with_or_without_checkpointing(quantized, dense, reentrant):
    base = peft.prepare_model_for_kbit_training(AutoModelForCausalLM.from_pretrained(quantized))
    if reentrant is not None:
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = gradients(adapted(base, init_lora_weights=False))
    expected = gradients(adapted(AutoModelForCausalLM.from_pretrained(dense), init_lora_weights=False))
    assert len(found) == 8
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=2e-3)


def test_gradients_pass_through_routed_experts(tmp_path):
    models = map(AutoModelForCausalLM.from_pretrained, twins(tmp_path, "qwen2_moe"))
    found, expected = (gradients(adapted(each, target_modules=["v_proj"], init_lora_weights=False)) for each in models)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=2e-3)


def test_the_trainer_trains_in_mixed_precision(quantized, device, tmp_path):
    slow_calls = dispatch.slow_calls()
    base = AutoModelForCausalLM.from_pretrained(quantized, dtype=torch.float16, device_map=device)
    model = adapted(peft.prepare_model_for_kbit_training(base), target_modules="all-linear")
    settings = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 6, "report_to": []}
    arguments = TrainingArguments(tmp_path, bf16=True, gradient_checkpointing=True, use_cpu=device == "cpu", **settings)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in token_ids(2, 16)])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0] and (tmp_path / "checkpoint-6" / "adapter_model.safetensors").is_file()
    assert dispatch.slow_calls() == slow_calls


def test_transformers_loads_an_adapter_with_its_base_and_saves_it_alone(adapter, quantized, tmp_path):
    folder, expected = adapter
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)), expected)
    generator = pipeline("text-generation", str(folder), tokenizer=str(quantized), device="cpu")
    assert torch.equal(logits(generator.model), expected)


def test_merging_says_why_not_and_its_advice_works(quantized, dense, adapter):
    folder, expected = adapter
    model = peft.PeftModel.from_pretrained(load(quantized).model, folder)
    with pytest.raises(InputError, match=r"rounding would erase.*--format dense"):
        model.merge_and_unload()
    assert torch.equal(logits(model), expected)
    merged = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(dense), folder).merge_and_unload()
    assert relative_error(logits(merged), expected) < 0.01


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}]
)
def test_what_needs_dense_weights_says_so(quantized, settings):
    with pytest.raises(InputError, match="needs dense weights"):
        adapted(load(quantized).model, **settings)


def test_a_second_adapter_follows_the_model_to_its_device(quantized, device):
    model = adapted(load(quantized).model).to(device, torch.float16)
    model.add_adapter("second", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = logits(model)
    model.set_adapter("second")
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    assert relative_error(logits(model), before) > 0.1


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"target_modules": "all-linear"}])
def test_other_models_train_and_merge_as_ever(settings):
    model = adapted(tiny_model(), **settings)
    assert {type(module).__module__.partition(".")[0] for module in model.modules()} == {
        "torch",
        "transformers",
        "peft",
    }
    train(model, steps=2)
    expected = logits(model)
    assert relative_error(logits(model.merge_and_unload()), expected) < 1e-4
