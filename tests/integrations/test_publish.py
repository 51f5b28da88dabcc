"""`save_pretrained` and `push_to_hub` write the whole model. The hub is a folder here."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from support.checkpoints import load, logits
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer

from awq import AutoAWQForCausalLM
from awq.checkpoint.card import read_card


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    source = save_tiny(tmp_path_factory.mktemp("whole") / "source")
    (source / "LICENSE").write_text("Some terms.")
    quantize_folder(source, source.with_name("out"))
    return source.with_name("out")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    class Hub:
        def __init__(self, token):
            pass

        def create_repo(self, repo_id, private, exist_ok):
            (tmp_path / repo_id).mkdir(parents=True, exist_ok=exist_ok)
            return SimpleNamespace(repo_id=repo_id)

        def file_exists(self, repo_id, name, revision):
            return (tmp_path / repo_id / name).exists()

        def hf_hub_download(self, repo_id, name, revision):
            return tmp_path / repo_id / name

        def upload_folder(self, repo_id, folder_path, delete_patterns, **options):
            for path in (tmp_path / repo_id).iterdir():
                if any(fnmatch(path.name, pattern) for pattern in delete_patterns):
                    path.unlink()
            shutil.copytree(folder_path, tmp_path / repo_id, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    return tmp_path / "owner" / "name"


def assert_is_whole(folder, original):
    assert torch.equal(logits(load(folder)), logits(original))
    assert AutoTokenizer.from_pretrained(folder)("café").input_ids == tiny_tokenizer()("café").input_ids
    assert (folder / "LICENSE").read_text() == "Some terms."
    assert read_card(folder / "README.md").is_intact


@pytest.mark.parametrize("opened", [AutoModelForCausalLM.from_pretrained, load], ids=["transformers", "awq"])
def test_saving_and_pushing(whole, hub, tmp_path, opened):
    opened(whole).save_pretrained(tmp_path / "copy")
    assert_is_whole(tmp_path / "copy", load(whole))
    opened(whole).push_to_hub("owner/name", tags=["mine"], max_shard_size="30KB")
    assert "mine" in huggingface_hub.ModelCard.load(hub / "README.md").data.tags
    assert len(list(hub.glob("*.safetensors"))) > 1
    opened(whole).save_pretrained(tmp_path / "copy", push_to_hub=True, repo_id="owner/name")
    assert [path.name for path in hub.glob("*.safetensors*")] == ["model.safetensors"]
    assert_is_whole(hub, load(whole))
    assert not (hub / "README.awq.md").exists()


def test_a_model_that_was_just_quantized_gets_its_new_card(whole, hub):
    model = AutoAWQForCausalLM.from_pretrained(whole.with_name("source"))
    model.quantize(calib_data=token_ids(16, 32).tolist(), max_calib_seq_len=32, effort="fast", device="cpu")
    model.push_to_hub("owner/name")
    assert_is_whole(hub, model)


def test_what_a_person_wrote_stays(whole, hub, tmp_path):
    for folder in (hub, tmp_path / "copy"):
        folder.mkdir(parents=True)
        (folder / "README.md").write_text("My own words.")
    tiny_tokenizer(adds_bos=True).save_pretrained(tmp_path / "copy")
    (tmp_path / "copy" / "secret.txt").write_text("Not for the hub.")
    load(whole).save_pretrained(tmp_path / "copy", push_to_hub=True, repo_id="owner/name")
    for folder in (hub, tmp_path / "copy"):
        assert (folder / "README.md").read_text() == "My own words."
        assert read_card(folder / "README.awq.md").is_intact
    assert AutoTokenizer.from_pretrained(tmp_path / "copy")("a").input_ids[0] == 1
    assert not (hub / "secret.txt").exists()


def test_other_models_are_saved_as_transformers_does(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
