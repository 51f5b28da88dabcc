"""What awq adds to `save_pretrained` and `push_to_hub`: the tokenizer, the card, and the source's other files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from transformers import PreTrainedTokenizerBase

from awq.checkpoint.card import read_card, restated, sealed
from awq.checkpoint.files import CARD, INDEX_SUFFIX, OWN_TOKENIZER_FILES, SAFETENSORS, VOCABULARY_FILES, matches
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles, copy_file
from awq.errors import CheckpointError
from awq.hf.export.save import write_card
from awq.hf.text.tokenizer import write_tokenizer
from awq.support.messages import get_logger

logger = get_logger(__name__)

BESIDE_CARD = "README.awq.md"  # our card, where a person has written the other
_SHARDS = (SAFETENSORS, SAFETENSORS + INDEX_SUFFIX, "model-*-of-*.safetensors")


@dataclass(frozen=True)
class Provenance:
    """Where a loaded model came from. The last three are known if it was quantized after loading."""

    source: Checkpoint
    side_files: SideFiles | None = None
    tokenizer: PreTrainedTokenizerBase | None = None  # the caller's
    card: str | None = None


def complete(folder: Path, provenance: Provenance) -> None:
    """Add to the weights and configs that transformers has saved. What the caller has saved there stays."""
    source = provenance.source
    with TemporaryDirectory() as scratch:
        staged = Path(scratch)
        try:
            (provenance.side_files or SideFiles(source, [folder])).copy(staged)
        except CheckpointError as error:
            logger.warning("%s has the weights, and lacks the tokenizer and other files. %s", folder, error)
        if provenance.tokenizer is not None:
            write_tokenizer(staged, provenance.tokenizer, source)
        if provenance.card is not None:
            write_card(staged, provenance.card)
        if (card := read_card(staged / CARD)) is not None and card.is_sealed:
            weight_bytes = sum(path.stat().st_size for pattern in _SHARDS[::2] for path in folder.glob(pattern))
            (staged / CARD).unlink()
            (folder / _card_name(folder / CARD)).write_bytes(restated(card, {}, weight_bytes).encode(errors="replace"))
        has_tokenizer = any((folder / name).is_file() for name in VOCABULARY_FILES)
        for path in filter(Path.is_file, staged.rglob("*")):
            name = path.relative_to(staged).as_posix()
            if not (folder / name).exists() and not (has_tokenizer and matches(name, OWN_TOKENIZER_FILES)):
                copy_file(path, name, folder)


def upload(
    folder: Path,
    repo_id: str,
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Sequence[str] | str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
) -> Any:
    """Upload a whole checkpoint in one commit, which also removes any earlier weights. The folder is a private copy."""
    hub = huggingface_hub.HfApi(token=token)
    repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr") and not create_pr:
        hub.create_branch(repo_id, branch=revision, exist_ok=True)
    if tags and (card := read_card(folder / CARD)) is not None:
        tagged = huggingface_hub.ModelCard(card.body if card.is_intact else (folder / CARD).read_text("utf-8-sig"))
        added = [tags] if isinstance(tags, str) else tags
        tagged.data["tags"] = list(dict.fromkeys([*(tagged.data.get("tags") or ()), *added]))
        (folder / CARD).write_text(sealed(str(tagged)) + card.notes if card.is_intact else str(tagged), "utf-8")
    if (folder / CARD).is_file() and hub.file_exists(repo_id, CARD, revision=revision):
        (folder / CARD).rename(folder / _card_name(Path(hub.hf_hub_download(repo_id, CARD, revision=revision))))
    return hub.upload_folder(
        repo_id=repo_id,
        folder_path=folder,
        revision=revision,
        create_pr=create_pr,
        commit_message=commit_message or "Upload a model quantized with awq",
        commit_description=commit_description,
        delete_patterns=list(_SHARDS),
    )


def _card_name(existing: Path) -> str:
    """Our card replaces only one of ours that nobody has added to, or the hub's own, which is metadata alone."""
    if (card := read_card(existing)) is None:
        return CARD
    written = card.notes if card.is_intact else REGEX_YAML_BLOCK.sub("", card.body, 1)
    return BESIDE_CARD if written.strip() else CARD
