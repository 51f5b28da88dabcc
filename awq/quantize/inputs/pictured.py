"""Chats with images, as a vision-language model's processor gives them to it."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor

from awq.checkpoint.reader import Checkpoint
from awq.corpus.chats import Chat
from awq.corpus.passages import CHARACTERS_PER_TOKEN
from awq.hf.context import context_length
from awq.hf.skeleton import runs_own_code
from awq.quantize.inputs.batch import Batch
from awq.support.extras import require
from awq.support.messages import get_logger, summary

logger = get_logger(__name__)

MAX_SIDE = 896  # pixels; a photograph at its full size would be most of the calibration's tokens
MAX_IMAGES = 4  # of a chat
PLACEHOLDER = "<image>"  # in LLaVA's data sets


def encode_chats(
    checkpoint: Checkpoint, model: Any, chats: Iterable[Chat], folders: Sequence[Path], tokens: int, length: int
) -> list[Batch]:
    """A batch for each chat, until they have so many `tokens`. A chat keeps about `length` tokens of its text.

    The images' paths are relative to one of the `folders`. Whatever can't be used is left out, with a warning.
    """
    try:
        processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=runs_own_code(checkpoint))
        if not hasattr(processor, "image_processor"):
            raise ValueError("its files are missing")
    except (ImportError, OSError, ValueError) as error:
        logger.warning("The images are left out, since the model's processor doesn't load: %s.", summary(error))
        return []
    batches, problems = [], []
    for chat in chats:
        try:
            batch = _encode(processor, chat, [_open(image, folders) for image in chat.images[:MAX_IMAGES]], length)
            if (count := batch.ids.numel()) > (context_length(model.config) or count):
                raise ValueError(f"its {count} tokens are more than the model takes")
        except Exception as error:  # a template is a program, and the libraries for images raise many kinds
            problems.append(summary(error))
            continue
        batches.append(batch)
        if (tokens := tokens - count) <= 0 and len(batches) > 1:
            break
    if problems:
        logger.warning("%d of the chats with images can't be used. For the first, %s.", len(problems), problems[0])
    return batches


def text_start(model: Any, ids: torch.Tensor) -> int:
    """Where the text after a sample's last image starts. Nothing before it is a prediction that could be judged."""
    marks = (getattr(model.config, key, None) for key in ("image_token_id", "image_token_index"))
    is_image = ids == next((mark for mark in marks if isinstance(mark, int)), -1)
    return int(is_image.nonzero()[-1]) + 1 if is_image.any() else 0


def _encode(processor: Any, chat: Chat, images: list[Any], length: int) -> Batch:
    """The images stand at the start of the first question."""
    messages, room, unplaced = [], length * CHARACTERS_PER_TOKEN, len(images)
    for message in (each for each in chat.messages if room > 0):
        text, shown = message["content"].replace(PLACEHOLDER, "").strip()[:room], unplaced * (message["role"] == "user")
        messages.append({**message, "content": [*[{"type": "image"}] * shown, {"type": "text", "text": text}]})
        room, unplaced = room - len(text), unplaced - shown
    text, start = processor.apply_chat_template(messages, tokenize=False), processor.tokenizer.bos_token
    has_start = bool(start) and text.startswith(start)
    inputs = dict(
        processor(
            text=[text], images=[images] if images else None, add_special_tokens=not has_start, return_tensors="pt"
        )
    )
    inputs.pop("attention_mask", None)
    ids = inputs.pop("input_ids")
    return Batch(ids, {key: value.half() if value.is_floating_point() else value for key, value in inputs.items()})


def _open(image: Any, folders: Sequence[Path]) -> Any:
    """From a path, a data URL, bytes or one of Pillow's images. Nothing is downloaded."""
    if isinstance(image, str) and image.startswith("data:"):
        image = base64.b64decode(image.partition(",")[2])
    elif isinstance(image, str):
        name = image.removeprefix("file://")
        if "://" in name:
            raise ValueError("its image is a URL, which awq doesn't fetch; give a path")
        found = (path for folder in folders if (path := folder / name.replace("\\", "/")).is_file())
        if (image := next(found, None)) is None:
            raise ValueError(f"there is no file {name!r:.80} beside the chats")
    if isinstance(image, bytes | Path):
        image = require("PIL.Image", "Reading images").open(io.BytesIO(image) if isinstance(image, bytes) else image)
    (picture := image.convert("RGB")).thumbnail((MAX_SIDE, MAX_SIDE))
    return picture
