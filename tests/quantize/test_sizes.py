"""Other widths, quantized ends and budgets, from a folder to a model that runs."""

import copy
import json
import re
from itertools import pairwise

import pytest
import torch
import transformers
from support.architectures import build
from support.checkpoints import contents, editing_tensors, load, logits, read_tensors, relative_error
from support.foreign import by_transformers
from support.runs import divergence, quantize_folder
from support.tiny import save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.cli import main
from awq.errors import InputError
from awq.modules.embedding import QuantEmbedding, TiedHead
from awq.modules.quant_linear import QuantLinear
from awq.quant.choices import BITS
from awq.quantize.options import Options
from awq.quantize.report.page import render

EMBEDDING = "model.embed_tokens"


@pytest.fixture(scope="module", params=["tied", "untied"])
def budgeted(request, tmp_path_factory):
    """The original, its folder, the folder of its best model in 6.5 bits a weight, and the run's result."""
    folder = tmp_path_factory.mktemp("budgeted")
    original = tiny_model(tie_word_embeddings=request.param == "tied", head_dim=32)  # as the GPU's attention needs
    source = save_tiny(folder / "source", original)
    return original, source, folder / "out", quantize_folder(source, folder / "out", size="6.5bpw", effort="default")


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def file_size(folder):
    return (folder / "model.safetensors").stat().st_size


def test_each_further_bit_loses_less(source, tmp_path, device):
    found = []
    for bits in BITS:
        result = quantize_folder(source, out := tmp_path / str(bits), device, samples=4, bits=bits)
        model = load(out, device)
        assert {layer.spec.bits for layer in model.modules() if isinstance(layer, QuantLinear)} == {bits}
        assert settings_of(out)["quant_method"] == ("awq" if bits == 4 else "compressed-tensors")
        assert f"in {bits} bits" in result.title
        found.append(divergence(model, tiny_model()))
    assert all(fewer > 2 * more for fewer, more in pairwise(found)), found


def test_a_budget_is_filled_and_never_exceeded(budgeted):
    original, _, out, result = budgeted
    budget = 6.5 * sum(parameter.numel() for parameter in original.parameters()) / 8
    assert 0.97 * budget <= file_size(out) <= budget
    assert len({(spec.bits, spec.group_size) for spec in result.specs.values()}) > 2
    for block in ("model.layers.0", "model.layers.1"):
        for fused in (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")):
            assert len({result.specs[f"{block}.{name}"] for name in fused}) == 1


def test_the_verdict_is_that_of_the_saved_model_with_its_ends(budgeted):
    original, _, out, result = budgeted
    model = load(out)
    assert isinstance(model.get_input_embeddings(), QuantEmbedding)
    assert isinstance(model.lm_head, TiedHead if original.config.tie_word_embeddings else QuantLinear)
    assert result.evaluation.kl == pytest.approx(
        divergence(model, original, torch.cat(result.samples.held_out)), rel=0.01
    )


def test_a_tied_weight_is_stored_and_held_once(budgeted):
    original, _, out, _ = budgeted
    assert any(key.startswith("lm_head") for key in read_tensors(out)) != original.config.tie_word_embeddings
    assert load(out).model.state_dict().keys() == read_tensors(out).keys()


def test_the_bits_go_where_the_loss_is(tmp_path):
    """The first block's MLP adds next to nothing to the stream, and the second one's dominates it."""
    model = tiny_model()
    for block, gain in zip(model.model.layers, (1e-3, 10), strict=True):
        block.mlp.down_proj.weight.data *= gain
    source = save_tiny(tmp_path / "source", model)
    uniform = quantize_folder(source, tmp_path / "uniform", head_bits=4)
    chosen = quantize_folder(source, tmp_path / "chosen", size=int(1.01 * file_size(tmp_path / "uniform")))
    quiet, loud = (chosen.specs[f"model.layers.{index}.mlp.up_proj"].bits for index in (0, 1))
    assert quiet == 2 and loud >= 4 and chosen.evaluation.kl < 0.7 * uniform.evaluation.kl


def test_the_engine_runs_it_as_transformers_loop_does(budgeted, device, caplog):
    fast, plain = (
        AutoAWQForCausalLM.from_quantized(budgeted[2], device_map=device, fuse_layers=fuses) for fuses in (True, False)
    )
    written = fast.generate(token_ids(2, 5).to(device), min_new_tokens=8, max_new_tokens=8, do_sample=False)
    predicted = logits(plain, written[:, :-1])[:, 4:]
    predicted[..., fast.generation_config.eos_token_id] = -torch.inf
    chosen = predicted.gather(2, written[:, 5:, None].cpu())[..., 0]
    torch.testing.assert_close(chosen, predicted.amax(2), rtol=0, atol=0.05)
    assert not [message for message in caplog.messages if "slow" in message or device == "cpu"]


@pytest.mark.gpu
def test_a_tied_head_follows_its_embedding_between_devices(budgeted):
    model = load(budgeted[2])
    expected = logits(model)
    assert relative_error(logits(model.to("cuda", torch.float16)), expected) < 0.01
    split = load(budgeted[2], {"": "cuda", EMBEDDING: "cpu"})
    assert relative_error(logits(split), expected) < 0.02


def test_compressed_tensors_gives_the_same_logits(budgeted):
    """The library is called itself, since transformers fails to initialize an embedding that it has packed."""
    library = pytest.importorskip("compressed_tensors")
    original, _, out, _ = budgeted
    theirs, settings = copy.deepcopy(original), library.QuantizationConfig.model_validate(settings_of(out))
    compressor = library.ModelCompressor(quantization_config=settings)
    library.quantization.apply_quantization_config(theirs, settings, run_compressed=False)
    compressor.compress_model(theirs)
    missing, unused = theirs.load_state_dict(read_tensors(out), strict=False)
    assert not unused and missing == ["lm_head.weight"] * original.config.tie_word_embeddings
    compressor.decompress_model(theirs)
    if missing:
        theirs.lm_head.weight = theirs.get_input_embeddings().weight
    assert relative_error(logits(theirs), logits(load(out))) < 1e-3


def test_transformers_loads_it_onto_the_kernels_and_saves_it(budgeted, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(budgeted[2])
    assert isinstance(model.get_input_embeddings(), QuantEmbedding)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(read_tensors(tmp_path), read_tensors(budgeted[2]), rtol=0, atol=0)
    assert relative_error(logits(load(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize("options", [{"bits": 3}, {"size": "15bpw", "head_bits": 16}], ids=str)
def test_with_whole_ends_transformers_loads_it_with_that_library_too(source, tmp_path, options):
    pytest.importorskip("compressed_tensors")
    quantize_folder(source, tmp_path / "out", samples=2, **options)
    settings = transformers.CompressedTensorsConfig()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=settings)
    assert not any(isinstance(module, QuantLinear) for module in theirs.modules())
    assert relative_error(logits(theirs), logits(load(tmp_path / "out"))) < 1e-3


def test_it_is_converted_and_saved_again_without_loss(budgeted, tmp_path, capsys):
    out, model = budgeted[2], load(budgeted[2])
    for format in ("dense", "compressed-tensors"):
        assert main(["convert", str(out), str(tmp_path / format), "--format", format]) == 0
    assert relative_error(logits(by_transformers(tmp_path / "dense")), logits(model)) < 1e-5
    model.save_quantized(tmp_path / "saved")
    for folder in ("compressed-tensors", "saved"):
        assert settings_of(tmp_path / folder) == settings_of(out)
        torch.testing.assert_close(
            read_tensors(tmp_path / folder), read_tensors(out), rtol=0, atol=0, check_dtype=False
        )
    assert main(["convert", str(out), str(tmp_path / "awq"), "--format", "awq"]) == 1
    assert "holds 4-bit layers" in capsys.readouterr().err and not (tmp_path / "awq").exists()


def test_the_api_writes_the_weights_that_the_command_does(budgeted, tmp_path):
    _, source, out, _ = budgeted
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(
        calib_data=token_ids(64, 32), max_calib_samples=16, max_calib_seq_len=32, device="cpu", size="6.5bpw"
    )
    assert relative_error(logits(model), logits(load(out))) < 1e-5
    model.save_quantized(tmp_path / "api")
    for file in ("model.safetensors", "config.json"):
        assert contents(tmp_path / "api")[file] == contents(out)[file]


def test_the_card_and_the_report_show_the_allocation(budgeted):
    *_, out, result = budgeted
    card, page = (out / "README.md").read_text(), render(result)
    assert "mixed-precision" in card and re.search(r"\| Embedding.* \| \d bits \|", card)
    drawn = re.findall(r'class="bits-(\d)"', page)
    assert sorted(map(int, drawn)) == sorted(spec.bits for spec in result.specs.values())


@pytest.mark.parametrize("options", [{"effort": "best"}, {"size": "6bpw"}], ids=str)
def test_what_needs_gradients_says_so(source, tmp_path, options):
    with torch.inference_mode(), pytest.raises(InputError, match=r"outside torch\.inference_mode"):
        quantize_folder(source, tmp_path / "out", samples=1, **options)


def test_resizing_says_how_to_get_a_dense_embedding(budgeted):
    with pytest.raises(AttributeError, match="--head-bits 16"):
        load(budgeted[2]).resize_token_embeddings(300)


def test_an_unknown_token_is_refused(budgeted):
    with pytest.raises(InputError, match="0 to 263"):
        load(budgeted[2])(torch.tensor([[264]]))


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3_text", "gptj", "bloom", "mixtral", "qwen2_moe", "llava"])
def test_a_budget_for_other_architectures(architecture, tmp_path, device):
    original = build(architecture).to(torch.bfloat16)
    source, out = save_tiny(tmp_path / "source", original), tmp_path / "out"
    budget = int((0.8 if architecture == "llava" else 0.6) * file_size(source))  # its vision tower stays whole
    result = quantize_folder(source, out, device, samples=8, size=budget)
    assert 0.97 * budget <= file_size(out) <= budget
    assert main(["convert", str(out), str(tmp_path / "dense"), "--format", "dense"]) == 0
    model, twin = load(out), by_transformers(tmp_path / "dense", architecture)
    assert relative_error(logits(model), logits(twin)) < 0.05
    assert divergence(model, original.float()) < 0.02
    assert relative_error(logits(by_transformers(out, architecture)), logits(model)) < 1e-5
    experts = {spec for name, spec in result.specs.items() if "layers.1." in name and ".experts." in name}
    assert len(experts) == (architecture in ("mixtral", "qwen2_moe"))


def test_a_budget_that_is_too_small_names_one_that_can_be_met(source, tmp_path):
    with pytest.raises(InputError, match="smallest size") as refusal:
        quantize_folder(source, tmp_path / "out", size="1bpw")
    assert not list(tmp_path.iterdir())
    for index, least in enumerate(re.search(r"is (\S+), or (\S+)\.$", str(refusal.value)).groups()):
        result = quantize_folder(source, tmp_path / str(index), samples=1, size=least)
        assert result.quantized_bytes <= result.budget and max(spec.bits for spec in result.specs.values()) <= 3


def test_a_budget_past_the_largest_model_gives_that_and_says_so(source, tmp_path, caplog):
    result = quantize_folder(source, tmp_path / "out", samples=1, size="1GB")
    assert {spec.bits for spec in result.specs.values()} == {8} and EMBEDDING not in result.specs
    assert "less than the budget" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 7}, "bits must be 2, 3, 4, 5, 6 or 8"),
        ({"bits": 3.0}, "bits must be"),
        ({"head_bits": 1}, "head bits must be"),
        ({"size": "lots"}, "such as 80MB"),
        ({"size": "-3bpw"}, "such as 80MB"),
        ({"size": "1GB", "bits": 4}, "Leave one out"),
        ({"bits": 3, "format": "awq"}, "4-bit layers"),
        ({"head_bits": 8, "scheme": "w4a8"}, "16-bit head"),
        ({"size": "1GB", "scale_only": True}, "export_compatible"),
    ],
    ids=str,
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Options(**options)


@pytest.mark.parametrize(
    ("tied", "head_bits", "objection"), [(True, 8, "tied to the head"), (False, 6, "6 bits"), (False, 4, None)]
)
def test_what_vllm_cannot_load_is_said_first(tmp_path, caplog, tied, head_bits, objection):
    source = save_tiny(tmp_path / "source", tiny_model(tie_word_embeddings=tied))
    caplog.set_level("INFO", "awq")
    result = quantize_folder(source, tmp_path / "out", samples=1, head_bits=head_bits)
    assert objection in caplog.messages[0] if objection else "vLLM can't" not in caplog.text
    assert result.specs[EMBEDDING].symmetric != tied
    assert any("Embedding" in group["targets"] for group in settings_of(tmp_path / "out")["config_groups"].values())


def test_an_end_whose_weight_the_model_reads_stays_whole(tmp_path):
    model = tiny_model("mamba", state_size=8, time_step_rank=8, tie_word_embeddings=False)
    result = quantize_folder(save_tiny(tmp_path / "source", model), tmp_path / "out", samples=1, head_bits=8)
    assert "reads its weight" in result.skipped["lm_head"] and "backbone.embeddings" in result.specs
    assert divergence(load(tmp_path / "out"), model) < 0.1


def test_a_head_that_is_tied_only_in_the_config_is_refused(tmp_path):
    source = save_tiny(tmp_path / "source", tiny_model(tie_word_embeddings=True))
    with editing_tensors(source) as tensors:
        tensors["lm_head.weight"] = tensors[f"{EMBEDDING}.weight"] + 1
    with pytest.raises(InputError, match="tie_word_embeddings"):
        quantize_folder(source, tmp_path / "out", head_bits=8)
