"""peft's LoRA adapters on the engine, against peft's own layers."""

import pytest
import torch
from support.engines import assert_greedy, left_padded, prompts_of, small_model

from awq.engine.mirror.generate import MirroredEngine
from awq.errors import InputError

peft = pytest.importorskip("peft")

PROMPTS = prompts_of(70) * 3  # the same, so that a page shared across adapters would show


def with_adapters(model, **settings):
    torch.manual_seed(0)
    first = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False, **settings)
    second = peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"], init_lora_weights=False, use_rslora=True)
    wrapper = peft.get_peft_model(model, first, adapter_name="first")
    wrapper.add_adapter("second", second)
    return wrapper.eval()


def generate(engine, **settings):
    return engine.generate(**left_padded(PROMPTS, engine.model.device), max_new_tokens=8, **settings)


def test_each_row_has_its_own_adapter(device, said):
    wrapper = with_adapters(small_model(device))
    output = generate(MirroredEngine(wrapper), adapter_names=["second", "__base__", "first"])
    assert len(set(map(tuple, output.tolist()))) == 3
    for name, row in (("second", 0), ("first", 2)):
        wrapper.set_adapter(name)
        assert_greedy(wrapper, PROMPTS[:1], output[row, None], 8)
    with wrapper.disable_adapter():
        assert_greedy(wrapper, PROMPTS[:1], output[1, None], 8)
    assert said() == []


def test_the_engine_follows_the_active_adapter_and_its_training(device, said):
    wrapper = with_adapters(small_model(device))
    engine, before = MirroredEngine(wrapper), None
    for change in (
        lambda: None,
        lambda: wrapper.set_adapter("second"),
        lambda: [value.data.neg_() for name, value in wrapper.named_parameters() if "lora_B" in name],
        wrapper.base_model.disable_adapter_layers,
    ):
        change()
        after = generate(engine)
        assert before is None or not torch.equal(after, before)
        assert_greedy(wrapper, PROMPTS, before := after, 8)
    assert said() == []


@pytest.mark.parametrize("reason", ["isn't plain LoRA", "several adapters", "training mode"])
def test_other_adapters_run_in_transformers_loop(said, reason):
    wrapper = with_adapters(small_model("cpu"), lora_bias="plain" in reason, lora_dropout=1e-9)
    if "several" in reason:
        wrapper.base_model.set_adapter(["first", "second"])
    for module in wrapper.modules():
        module.training = "training" in reason and isinstance(module, torch.nn.Dropout)
    assert torch.equal(
        generate(MirroredEngine(wrapper)), wrapper.generate(**left_padded(PROMPTS, "cpu"), max_new_tokens=8)
    )
    assert reason in said()[0]


def test_an_unknown_adapter_is_named():
    with pytest.raises(InputError, match="no adapter named 'third'"):
        generate(MirroredEngine(with_adapters(small_model("cpu"))), adapter_names=["third"] * 3)
