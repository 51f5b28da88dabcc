import socket

import pytest
import torch
from support.checkpoints import contents, load, logits, quantized_model, read_tensors, relative_error
from support.tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.errors import AWQError, InputError
from awq.modules.quant_linear import QuantLinear


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantize_save_load_generate(tmp_path, device, dtype, text_file, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("local files need no network"))
    original = tiny_model("qwen2").to(dtype)
    model = AutoAWQForCausalLM.from_pretrained(save_tiny(tmp_path / "source", original))
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    model.quantize(tiny_tokenizer(), quant_config=settings, calib_data=[text_file.read_text("utf-8")], device=device)
    model.save_quantized(tmp_path / "out")
    assert (model.device.type, model.model.dtype) == ("cpu", dtype)

    loaded = load(tmp_path / "out", device)
    assert {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())} == {device}
    assert sum(isinstance(module, QuantLinear) for module in loaded.modules()) == 14
    assert relative_error(logits(loaded), logits(model)) < 0.08
    assert relative_error(logits(loaded), logits(original.float())) < 0.4
    prompt = token_ids(1, 5).to(device)
    output = loaded.generate(prompt, max_new_tokens=6, min_new_tokens=6)
    assert output.shape == (1, 11) and torch.equal(output[:, :5], prompt)


def test_it_quantizes_in_inference_mode(source):
    with torch.inference_mode():
        model = AutoAWQForCausalLM.from_pretrained(source)
        model.quantize(calib_data=token_ids(8, 32).tolist(), max_calib_samples=6, max_calib_seq_len=32, device="cpu")
        assert relative_error(logits(model), logits(tiny_model())) < 0.4


def test_a_model_loaded_onto_a_device_is_quantized_there(source, device):
    model = AutoAWQForCausalLM.from_pretrained(source, torch.float16, device_map=device)
    model.quantize(max_calib_samples=32, max_calib_seq_len=32)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert relative_error(logits(model), logits(tiny_model())) < 0.4


def test_two_runs_write_the_same_bytes(source, tmp_path, device):
    for name in "ab":
        quantized_model(source, device=device).save_quantized(tmp_path / name)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_a_sequence_gives_the_same_logits_alone_padded_and_later(quantized, device, side):
    model, short, long = load(quantized, device), token_ids(1, 5, seed=2), token_ids(1, 19, seed=3)
    alone = logits(model, short)

    place = slice(14, 19) if side == "left" else slice(0, 5)
    batch, mask = torch.cat([torch.zeros_like(long), long]), torch.ones(2, 19, dtype=torch.int64)
    batch[0, place], mask[0] = short[0], 0
    mask[0, place] = 1
    inputs = {"input_ids": batch, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    padded = model(**{name: tensor.to(device) for name, tensor in inputs.items()}).logits[:1, place].float().cpu()
    assert relative_error(padded, alone) < (1e-5 if device == "cpu" else 1e-2)

    model.generate(token_ids(3, 7).to(device), max_new_tokens=4)
    assert torch.equal(logits(model, short), alone)


def test_generating_with_the_cache_matches_the_plain_forward_pass(quantized):
    model = load(quantized)
    output = model.generate(token_ids(1, 5), max_new_tokens=8)
    assert torch.equal(logits(model, output)[0, 4:-1].argmax(-1), output[0, 5:])


def test_a_loaded_model_moves_and_casts(quantized, device):
    moved = load(quantized).to(device, torch.float16)
    assert relative_error(logits(moved), logits(load(quantized))) < 0.02


def test_calls_out_of_order_are_refused(source, quantized, tmp_path):
    with pytest.raises(AWQError, match="not quantized yet"):
        AutoAWQForCausalLM.from_pretrained(source).save_quantized(tmp_path / "out")
    with pytest.raises(AWQError, match="not quantized yet"):
        AutoAWQForCausalLM.from_pretrained(source).pack()
    with pytest.raises(InputError, match="already quantized"):
        load(quantized).quantize()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokenizer": {"w_bit": 4}}, "first argument is a tokenizer"),
        ({"max_calib_samples": 0}, "at least 1 sample"),
        ({"max_calib_seq_len": 1.5}, "at least 2 tokens"),
        ({"effort": "most"}, "effort must be one of"),
        ({"format": "exl2"}, "format must be awq, compressed-tensors, gptq or gguf"),
        ({"quantizer_cls": object}, "can't run a quantizer_cls"),
        ({"quant_config": {"w_bit": 7}}, "must be 2, 3, 4, 5, 6 or 8"),
        ({"quant_config": {"w_bit": 3}, "bits": 5}, "Give one of them"),
        ({"quant_config": {"zero_point": False}}, "supports only True"),
        ({"modules_to_not_convert": "mlp"}, "must be a list"),
        ({"device": "meta"}, "not a device that awq runs on"),
        ({"device": "gpu"}, "not a device that awq runs on"),
        ({"device": "cuda:99"}, "There is no cuda:99"),
    ],
)
def test_bad_arguments_are_refused(source, arguments, message):
    with pytest.raises(InputError, match=message):
        AutoAWQForCausalLM.from_pretrained(source).quantize(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.int8}, "dtype must be"),
        ({"dtype": "float16", "torch_dtype": torch.float32}, "they differ"),
        ({"fuse_layer": True}, "'fuse_layer' is neither an argument"),
        ({"download_kwargs": {"vocab_size": 1}}, "has no option 'vocab_size'"),
        ({"download_kwargs": "main"}, "must be a dictionary"),
    ],
)
def test_bad_loading_arguments_are_refused(quantized, arguments, message):
    with pytest.raises(InputError, match=message):
        AutoAWQForCausalLM.from_quantized(quantized, **arguments)


@pytest.mark.parametrize("format", ["awq", "compressed-tensors"])
def test_the_inner_model_saves_itself_as_the_outer_does(source, tmp_path, format):
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(calib_data=token_ids(4, 32), modules_to_not_convert=["o_proj"], effort="fast", format=format)
    model.save_quantized(tmp_path / "outer")
    model.model.save_pretrained(tmp_path / "inner")
    load(tmp_path / "outer").model.save_pretrained(tmp_path / "loaded")
    outer, *others = (Checkpoint(tmp_path / name) for name in ("outer", "inner", "loaded"))
    assert outer.config["quantization_config"]["quant_method"] == format and (outer.folder / "README.md").is_file()
    for other in others:
        assert other.config["quantization_config"] == outer.config["quantization_config"]
        torch.testing.assert_close(read_tensors(other.folder), read_tensors(outer.folder), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_model_of_llama_3_8b_width_on_the_gpu(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        original = tiny_model(**shape, head_dim=128, max_position_embeddings=512).bfloat16()
    model = AutoAWQForCausalLM.from_pretrained(save_tiny(tmp_path / "source", original))
    model.quantize(max_calib_samples=32, max_calib_seq_len=128, device="cuda")
    model.save_quantized(tmp_path / "out")

    loaded = load(tmp_path / "out", "cuda")
    down = loaded.model.model.layers[1].mlp.down_proj
    assert (down.in_features, down.group_size, loaded.model.dtype) == (14336, 128, torch.bfloat16)
    assert relative_error(logits(loaded), logits(original)) < 0.5  # unrelated logits are off by 1.4
    output = loaded.generate(token_ids(2, 5).cuda(), max_new_tokens=8, min_new_tokens=8)
    assert output.shape == (2, 13)
