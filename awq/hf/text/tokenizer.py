"""A checkpoint's tokenizer: loading it, and saving one that the caller has changed."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from awq.checkpoint.files import TOKENIZER_FILES, VOCABULARY_FILES, read_json
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import copy_file
from awq.errors import CheckpointError
from awq.hf.skeleton import parse_config, runs_own_code
from awq.support.messages import summary

_PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")  # in the order that transformers tries them
_ADDED_TOKENS = ("special_tokens_map.json", "added_tokens.json")  # read by every transformers, and written by some


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return runs_own_code(checkpoint) or any(map(checkpoint.tokenizer_files.has, VOCABULARY_FILES))


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """If it has no chat template, it takes the processor's."""
    if not has_tokenizer(checkpoint):  # transformers 5 would make up one with an empty vocabulary
        raise CheckpointError(f"{checkpoint.name} has no tokenizer. Copy the original model's tokenizer files into it.")
    config, folder = parse_config(checkpoint), checkpoint.tokenizer_files.folder
    try:
        if runs_own_code(checkpoint):  # its code may read its files at any time
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=True)
        else:
            with TemporaryDirectory() as scratch:
                for path in (path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()):
                    copy_file(path, path.relative_to(folder).as_posix(), Path(scratch))
                tokenizer = AutoTokenizer.from_pretrained(scratch, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise CheckpointError(
            f"Can't load the tokenizer of {checkpoint.name}: {summary(error)}. Download its files again."
        ) from error
    return with_chat_template(tokenizer, checkpoint)


def with_chat_template(tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """The tokenizer, or if it has no template, a copy with the processor's."""
    if not tokenizer.chat_template and (template := _processor_template(checkpoint)):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase, source: Checkpoint) -> None:
    """Write a tokenizer over the copies of the source's files. Only those that would contradict it are removed."""
    vocabulary = tokenizer.get_vocab()
    try:
        original = load_tokenizer(source)
    except CheckpointError:
        original = tokenizer
    original_vocabulary = original.get_vocab()
    stale: list[str] = []
    if (original_vocabulary, original.special_tokens_map) != (vocabulary, tokenizer.special_tokens_map):
        stale += (*_ADDED_TOKENS, "tokenizer.json")
    if not original_vocabulary.items() <= vocabulary.items():
        stale += (*VOCABULARY_FILES, "merges.txt")
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library reports a full disk as a plain Exception
        raise OSError(error) from error


def _processor_template(checkpoint: Checkpoint) -> str | None:
    paths = (checkpoint.folder / name for name in _PROCESSOR_TEMPLATES)
    templates = (read_json(path).get("chat_template") for path in paths if path.is_file())
    return next((template for template in templates if isinstance(template, str)), None)
