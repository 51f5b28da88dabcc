import json
import random

import pytest
from support.gguf_models import AWKWARD, PATTERNS, VOCABULARY, WITH_SPECIAL, byte_level, sentencepiece, tiny
from support.tiny import tiny_tokenizer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import GenerationConfig

from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.gguf.description import describe
from awq.gguf.vocabulary import vocabulary
from awq.gguf.writer import write_gguf


def written(folder, tokenizer, **generation):
    """A file's header alone, and its description."""
    model = tiny()
    model.generation_config.update(**generation)
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    description = describe(Checkpoint(folder), model)
    tensors = (slot.arrange((), None, model.get_parameter) for slot in description.slots)
    write_gguf(folder / "out.gguf", description, "Q8_0", {}, tensors)
    return folder / "out.gguf", description


def shuffled(count=60):
    whole, generator = "".join(AWKWARD), random.Random(0)
    starts = ([generator.randrange(len(whole)) for _ in range(6)] for _ in range(count))
    return ["x" + "".join(whole[start : start + 5] for start in each) + " unmerged" for each in starts]


@pytest.mark.parametrize("name", PATTERNS)
def test_byte_level_tokenizers_give_the_same_ids(name, llama_cpp, tmp_path):
    tokenizer = byte_level(name, adds_bos=name in ("tekken", "qwen2"))
    tokenizer.add_tokens(["<tool>"])
    path, description = written(tmp_path, tokenizer)
    texts = AWKWARD + WITH_SPECIAL + shuffled()
    assert description.metadata["tokenizer.ggml.pre"] == name and not description.warnings
    assert llama_cpp.tokens(path, texts) == tokenizer(texts).input_ids


def test_the_texts_tell_the_pre_tokenizers_apart():
    found = {str(byte_level(name)(AWKWARD + shuffled()).input_ids) for name in PATTERNS}
    assert len(found) == len(PATTERNS)


@pytest.mark.parametrize("prefix", ["normalizer", "metaspace", None])
def test_sentencepiece_tokenizers_give_the_same_ids(prefix, llama_cpp, tmp_path):
    tokenizer = sentencepiece(prefix)
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    path, description = written(tmp_path, tokenizer)
    texts = AWKWARD + shuffled() + ([] if prefix == "metaspace" else WITH_SPECIAL)
    assert llama_cpp.tokens(path, texts) == tokenizer(texts).input_ids
    assert ["differ by a space" in warning for warning in description.warnings] == [True] * (prefix == "metaspace")


@pytest.mark.parametrize(("folder", "strips"), [("mine", True), ("Phi-3-mini", True), ("from-phi3", False)])
def test_spaces_after_a_special_token_follow_the_tokenizer_and_not_the_name(folder, strips, llama_cpp, tmp_path):
    tokenizer = sentencepiece("normalizer")
    stripping = [
        AddedToken(text, rstrip=strips, normalized=False, special=True) for text in ("<pad>", "</s>", "<|user|>")
    ]
    tokenizer.add_tokens([*stripping, AddedToken("<|endoftext|>", normalized=False, special=True)], special_tokens=True)
    path, description = written(tmp_path / folder, tokenizer)
    texts = ["<|user|>\n a</s>  b<|endoftext|>\nc"]
    assert llama_cpp.tokens(path, texts) == tokenizer(texts).input_ids and not description.warnings


def test_stops_templates_sampling_and_the_licence_are_in_the_file(llama_cpp, library, tmp_path):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<over>", "<out>"], special_tokens=True)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool use": "{{ tools }}"}
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<over>", "<out>"])
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    path, _ = written(tmp_path, tokenizer, eos_token_id=stops[:0:-1], do_sample=True, temperature=0.5, top_k=7)
    assert llama_cpp.stops(path) == stops
    expected = {
        "tokenizer.chat_template": "{{ messages }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.chat_templates": ["tool_use"],
        "general.license": "mit",
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 7,
    }
    fields = library.GGUFReader(path).fields
    assert {key: fields[key].contents() for key in expected} == expected


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def without_a_merge():
    rules = json.loads((tokenizer := sentencepiece(None)).backend_tokenizer.to_str())
    rules["model"]["merges"].pop(0)
    return changed(tokenizer, model=Tokenizer.from_str(json.dumps(rules)).model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed(byte_level(), normalizer=normalizers.Lowercase()), "Lowercase"),
        (
            lambda: changed(byte_level(), pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
            "add_prefix_space",
        ),
        (
            lambda: changed(byte_level(), pre_tokenizer=pre_tokenizers.ByteLevel(False, use_regex=False)),
            "splits text by",
        ),
        (lambda: changed(byte_level(), model=models.WordLevel({"a": 0}, "a")), "WordLevel"),
        (lambda: changed(sentencepiece(None), pre_tokenizer=pre_tokenizers.Whitespace()), "Whitespace"),
        (lambda: changed(sentencepiece(None), normalizer=None), "neither byte-level"),
        (without_a_merge, "no merge of it"),
        (tiny_tokenizer, "no merges"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(make, message):
    with pytest.raises(InputError, match=f"can't describe .*{message}"):
        vocabulary(make(), VOCABULARY, GenerationConfig())
