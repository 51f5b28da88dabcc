"""A vision-language model, calibrated on the images in a file of chats."""

import base64
import json
import logging

import pytest
import torch
import transformers
from support.architectures import IMAGE_TOKEN, build
from support.checkpoints import load, read_tensors
from support.runs import stop_at_the_second_block
from support.tiny import prose, tiny_tokenizer, token_ids

from awq.cli import main
from awq.corpus import Corpus
from awq.quantize.trace.chain import BlockChain

Image = pytest.importorskip("PIL.Image")

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}\n{% endfor %}"
)
# How data sets attach an image to a question: the question's content, and the row's other columns.
SPELLINGS = {
    "llava": lambda path: ("<image>\nWhat is it?", {"image": path}),
    "a list": lambda path: ([{"type": "image"}, {"type": "text", "text": "What is it?"}], {"images": [path]}),
    "transformers": lambda path: ([{"type": "image", "path": path}, {"type": "text", "text": "What is it?"}], {}),
    "openai": lambda path: ([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": path}}], {}),
}


def row(path, number=0, spelling="llava"):
    question, columns = SPELLINGS[spelling](path)
    answer = {"role": "assistant", "content": prose(number, 8)}
    return {"messages": [{"role": "user", "content": question}, answer], **columns}


@pytest.fixture
def quantize(tmp_path, caplog):
    """Quantizes a tiny LLaVA on the rows, beside a folder of images."""
    caplog.set_level(logging.INFO, "awq")
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<unused>", "<image>"]})
    assert tokenizer.convert_tokens_to_ids("<image>") == IMAGE_TOKEN
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    counting = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **counting).save_pretrained(
        tmp_path / "source"
    )
    build("llava").save_pretrained(tmp_path / "source")
    (tmp_path / "data" / "images").mkdir(parents=True)
    for number in range(12):
        pixels = token_ids(20, 60, seed=number).byte().view(20, 20, 3).numpy()
        Image.fromarray(pixels).save(tmp_path / "data" / "images" / f"{number}.png")

    def run(rows, out="out", runner=lambda arguments: main(["quantize", *arguments])):
        (chats := tmp_path / "data" / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
        quickly = ["--samples", "8", "--seq-len", "64", "--device", "cpu"]
        return runner([str(tmp_path / "source"), str(tmp_path / out), "--calib", str(chats), *quickly])

    return run


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_an_image_is_found(spelling):
    (chat,) = Corpus([row("a.png", spelling=spelling)]).documents()
    assert chat.images == ["a.png"]


def test_the_images_change_the_result_wherever_they_are_kept(quantize, tmp_path, caplog):
    paths = [f"images/{number}.png" for number in range(12)]
    urls = [
        f"data:image/png;base64,{base64.b64encode((tmp_path / 'data' / path).read_bytes()).decode()}" for path in paths
    ]
    variants = {"files": paths, "inline": urls, "others": paths[::-1]}
    quantize([row(path, n) for n, path in enumerate(paths)], "files", stop_at_the_second_block)
    for out, images in variants.items():
        assert quantize([row(image, n) for n, image in enumerate(images)], out) == 0
    files, inline, others = (read_tensors(tmp_path / out) for out in variants)
    assert all(map(torch.equal, files.values(), inline.values())) and "Resuming" in caplog.text
    assert not all(map(torch.equal, files.values(), others.values()))
    assert "with images" in (tmp_path / "files" / "README.md").read_text(encoding="utf-8")
    assert (
        "text only" not in caplog.text and load(tmp_path / "files").generate(token_ids(1, 4), max_new_tokens=2).numel()
    )


@pytest.mark.parametrize(
    ("image", "cause"), [(None, "text only"), ("gone.png", "no file 'gone.png'"), ("https://a.test/b.png", "is a URL")]
)
def test_without_images_it_says_that_it_used_text_only(image, cause, quantize, tmp_path, caplog):
    assert quantize([row(image, number) for number in range(12)]) == 0
    assert cause in caplog.text and "(text only)" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


@torch.no_grad()
def test_what_a_model_adds_between_its_blocks_is_recorded():
    """As Qwen3-VL adds its images again after its first blocks."""
    model, ids, shift = build("llava"), token_ids(1, 12), torch.randn(1, 12, 64)
    ids[0, 2:6] = IMAGE_TOKEN
    chain, extra = BlockChain(model), {"pixel_values": torch.randn(1, 3, 16, 16)}
    first, second = chain.blocks.values()
    second.register_forward_pre_hook(lambda _, args: (args[0] + shift, *args[1:]))
    expected = model(ids, **extra).logits
    hidden, calls = chain.record(ids, extra)
    second._forward_pre_hooks.clear()
    assert calls[0].entry is None
    torch.testing.assert_close(chain.logits(calls[1](second, calls[1].entry.after(calls[0](first, hidden)))), expected)
