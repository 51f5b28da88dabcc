"""The real `datasets` library, with local folders standing in for the hub's repositories."""

import pytest
from support.corpora import ROWS, TEXTS, as_jsonl, read, saved

from awq.corpus import Corpus, hub
from awq.errors import InputError

datasets = pytest.importorskip("datasets")

SUBSETS = """---
configs:
- {config_name: en, data_files: en.jsonl}
- {config_name: fr, data_files: fr.jsonl}
---
"""


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    def load_dataset(name, subset, **options):
        assert options == {"streaming": True, "trust_remote_code": False}
        if not (tmp_path / name).is_dir():
            raise ConnectionError("no such repository")
        return real(str(tmp_path / name), subset, cache_dir=str(tmp_path / "cache"), **options)

    real = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_splits_and_columns(repositories):
    saved(repositories / "owner/set-2.5/train.jsonl", as_jsonl())
    saved(repositories / "owner/set-2.5/test.jsonl", as_jsonl(ROWS[:1]))
    assert read("owner/set-2.5") == TEXTS
    assert read("owner/set-2.5", split="test", text_column="label") == ["text"]
    with pytest.raises(InputError, match=r"no split 'dev'\. Choose from: train, test"):
        Corpus("owner/set-2.5", "dev")


def test_subsets(repositories):
    for name, content in {"README.md": SUBSETS, "en.jsonl": '{"text": "yes"}', "fr.jsonl": '{"text": "oui"}'}.items():
        saved(repositories / "owner/set" / name, content)
    assert read("owner/set:fr") == ["oui"]
    with pytest.raises(InputError, match="owner/name:subset"):
        Corpus("owner/set")


def test_pileval_is_the_start_of_each_document_in_the_piles_validation_set(repositories):
    rows = as_jsonl([{"text": "x" * 10**4, "meta": {"pile_set_name": "Books3"}}, {"text": "short", "meta": None}])
    saved(repositories / hub.PILEVAL_ID / "val.jsonl.zst", pytest.importorskip("zstandard").compress(rows.encode()))
    assert read("pileval", split="train", text_column="text") == ["x" * hub.PILEVAL_CHARACTERS, "short"]


def test_failures_are_explained(repositories):
    with pytest.raises(InputError, match=r"no file or folder owner/gone, and the hub .*\(no such repository\)"):
        Corpus("owner/gone")
    saved(repositories / "owner/broken/train.jsonl", "{oops")
    with pytest.raises(InputError, match="owner/broken"):
        Corpus("owner/broken")


def test_the_librarys_own_objects_and_folders(tmp_path):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS[:1]), train=datasets.Dataset.from_list(ROWS))
    splits.save_to_disk(tmp_path)
    assert read(splits) == read(splits["train"].to_iterable_dataset()) == read(tmp_path) == TEXTS
    assert read(splits, split="test") == read(tmp_path, split="test") == TEXTS[:1]
    frame = splits["train"].to_pandas()
    assert read(frame["text"]) == TEXTS
    with pytest.raises(InputError, match="not a DataFrame"):
        Corpus(frame)
