"""Models that see images: the engine runs their texts, and hands a call with an image to transformers."""

import pytest
import torch
from support.checkpoints import relative_error
from support.engines import TOLERANCE, assert_greedy, expected_logits, left_padded, prompts_of, watch_steps
from support.tiny import save_tiny, tiny_tokenizer
from support.vision_models import VISION_MODELS, call_with_image, image_marks, needs_family, vision_model

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.cli import main
from awq.engine.generation import Engine
from awq.engine.mirror.checks import UnsupportedError, family_of
from awq.engine.mirror.families import VISION_FAMILIES
from awq.engine.mirror.generate import MirroredEngine
from awq.serve.settings import ModelSettings

PROMPTS = prompts_of(19, 1, 8)


def needs_image_masks(model_type):
    if model_type == "gemma3":
        pytest.importorskip("torch", minversion="2.6")  # transformers can't make its mask for an image before


def check_text(engine):
    model, inputs = engine.model, left_padded(PROMPTS, engine.model.device)
    expected = expected_logits(model, PROMPTS[0][:1], [*PROMPTS[0][1:], 0])
    assert relative_error(engine.logits(PROMPTS[0]).float().cpu(), expected) < TOLERANCE[model.dtype]
    output = engine.generate(**inputs, **image_marks(model, inputs["input_ids"]), max_new_tokens=4)
    assert_greedy(model, PROMPTS, output, 4)


def test_every_family_is_tested():
    assert VISION_MODELS.keys() == VISION_FAMILIES.keys()


@pytest.mark.parametrize("quantized", [True, False], ids=["quantized", "dense"])
@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_a_text_runs_on_the_engine(device, model_type, quantized, said):
    check_text(MirroredEngine(vision_model(device, model_type, quantized)))
    assert said() == []


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_an_image_goes_to_transformers_and_leaves_no_trace(model_type, said):
    needs_image_masks(model_type)
    engine = MirroredEngine(model := vision_model("cpu", model_type), reuse_cache=True)
    call, beams = {**call_with_image(model), "max_new_tokens": 3}, {"max_new_tokens": 3, "num_beams": 2}
    expected_text = model.generate(**left_padded(PROMPTS, "cpu"), **beams)
    expected = model.generate(**call)
    for _ in range(2):
        assert torch.equal(engine.generate(**call), expected)
        check_text(engine)
    assert ["pixel_values" in message for message in said()] == [True]
    assert torch.equal(engine.generate(**left_padded(PROMPTS, "cpu"), **beams), expected_text)


def test_tokens_marked_as_an_image_go_to_transformers(said):
    needs_image_masks("gemma3")
    model, ids = vision_model("cpu", "gemma3"), torch.tensor(PROMPTS[:1])
    MirroredEngine(model).generate(ids, token_type_ids=(ids > 99).long(), max_new_tokens=1)
    assert "token_type_ids" in said()[0]


def test_the_tower_may_be_anything_and_the_text_part_is_followed(said):
    engine = MirroredEngine(model := vision_model("cpu", "mistral3"))
    model.model.vision_tower.register_forward_hook(lambda *_: None)
    model.model.multi_modal_projector.half().train()
    check_text(engine)
    model.config.text_config.sliding_window = 2
    check_text(engine)
    assert said() == []
    model.model.language_model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match=r"language_model\.norm has a hook"):
        family_of(model)


def test_an_adapter_may_cover_the_tower_too(said):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "fc1", "down_proj"], init_lora_weights=False)
    wrapper, inputs = peft.get_peft_model(vision_model("cpu", "gemma3"), config).eval(), left_padded(PROMPTS, "cpu")
    output = MirroredEngine(wrapper).generate(**inputs, token_type_ids=inputs["input_ids"] * 0, max_new_tokens=4)
    assert_greedy(wrapper, PROMPTS, output, 4)
    assert said() == []


def test_mistral_3_is_known_by_its_language_model(said):
    with pytest.raises(UnsupportedError, match="granite within mistral3"):
        family_of(vision_model("cpu", "mistral3", model_type="granite"))
    needs_family("ministral3")
    check_text(MirroredEngine(vision_model("cpu", "mistral3", model_type="ministral3")))
    assert said() == []


def test_the_commands_run_a_checkpoint_on_the_engine(tmp_path, monkeypatch, said):
    source, out = save_tiny(tmp_path / "source", vision_model("cpu", "qwen2_5_vl", False).bfloat16()), tmp_path / "out"
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(quant_config={"q_group_size": 32}, calib_data=prompts_of(*[16] * 4), max_calib_seq_len=16)
    model.save_quantized(out)
    steps = watch_steps(monkeypatch)
    assert main(["generate", str(out), "--prompt", "a river", "--max-new-tokens", "2"]) == 0
    assert steps
    assert said() == []

    pytest.importorskip("starlette")
    from awq.serve.backend import Backend

    backend = Backend(Checkpoint(out), tiny_tokenizer(), ModelSettings(str(out), "served", {}, None, 0, None, 128, 2))
    assert isinstance(backend.engine, Engine)
    assert said() == []
