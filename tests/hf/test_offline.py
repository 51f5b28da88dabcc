"""A hub cache that another tool filled holds only what that tool reads."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from support.checkpoints import load

from awq.checkpoint.files import matches
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.errors import CheckpointError

pytestmark = pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this hub client takes any cache for whole"
)


@pytest.fixture
def lacking(quantized, tmp_path, monkeypatch):
    """The files of owner/name that the cache lacks, to add to."""
    snapshot, absent = shutil.copytree(quantized, tmp_path / "0123abcd"), ["README.md", ".gitattributes", "onnx/a"]
    (snapshot / "README.md").unlink()

    def snapshot_download(name, allow_patterns, ignore_patterns=(), **options):
        if any(matches(file, allow_patterns) and not matches(file, ignore_patterns) for file in absent):
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(
        huggingface_hub, "get_cached_repo_tree", lambda *_, **__: [SimpleNamespace(path=name) for name in absent]
    )
    return absent


def test_it_loads_and_saves_and_what_is_missing_is_named(lacking, tmp_path, caplog):
    model = load("owner/name")
    assert not caplog.text
    model.save_quantized(tmp_path / "out")
    assert "the checkpoint will lack README.md." in caplog.text


def test_no_checkpoint_is_made_without_a_file_that_changes_its_answers(lacking):
    lacking.append("additional_chat_templates/tool_use.jinja")
    with pytest.raises(CheckpointError, match=r"lacks additional_chat_templates/tool_use\.jinja"):
        SideFiles(Checkpoint("owner/name"))
