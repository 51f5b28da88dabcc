"""A tokenizer in llama.cpp's terms, from what it does in transformers. One that llama.cpp lacks is refused."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from transformers import GenerationConfig

from awq.gguf.families import undescribed

SPACE = "\u2581"  # SentencePiece's
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_WORD, _DIGIT, _DIGITS = _LEAD + r"\p{L}+", r"\p{N}", r"\p{N}{1,3}"
_MARKS, _MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_PATTERN = "|".join((_SUFFIX, _WORD, _DIGITS, _MARKS, _SPACES))
# llama.cpp's names for the patterns that split text in turn, and for whether a word in the vocabulary skips merging.
PRE_TOKENIZERS = {
    "gpt-2": ([GPT2_PATTERN], False),
    "smollm": ([_DIGIT, GPT2_PATTERN], False),
    "llama-bpe": ([_LLAMA3_PATTERN], True),
    "smaug-bpe": ([_LLAMA3_PATTERN], False),
    "qwen2": (["|".join((_SUFFIX, _WORD, _DIGIT, _MARKS, _SPACES))], False),
    "tekken": (["|".join((*_CASED, _DIGIT, _MARKS_AND_SLASHES, _SPACES))], True),
    "gpt-4o": (["|".join((*(f"{each}{_SUFFIX}?" for each in _CASED), _DIGITS, _MARKS_AND_SLASHES, _SPACES))], False),
}
# In a model whose name says Phi-3, llama.cpp drops the spaces after each added token but these, which must exist.
PHI3_KEEPS_SPACES, PHI3_END = {"<unk>", "<s>", "<|endoftext|>"}, "</s>"


class TokenKind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


@dataclass
class Vocabulary:
    values: dict[str, Any] = field(default_factory=dict)  # by key, without "tokenizer." in front
    warnings: list[str] = field(default_factory=list)
    strips_like_phi3: bool = False


def vocabulary(tokenizer: Any, size: int, generation: GenerationConfig) -> Vocabulary:
    """For a model with `size` rows in its embedding."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise undescribed(f"a {type(tokenizer).__name__}, which has no tokenizer.json")
    rules, found = json.loads(tokenizer.backend_tokenizer.to_str()), Vocabulary()
    model = rules["model"]
    if model["type"] != "BPE" or any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix", "dropout"))):
        raise undescribed(f"a tokenizer with this {model['type']} model")
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)

    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenKind.UNUSED] * size
    for text, index in model["vocab"].items():
        if index >= size:
            raise undescribed(f"a tokenizer with the id {index}, for a model of {size} tokens")
        is_byte = not is_byte_level and BYTE_TOKEN.fullmatch(text)
        tokens[index], kinds[index] = text, TokenKind.BYTE if is_byte else TokenKind.NORMAL
    added = [token for token in rules["added_tokens"] if token["id"] < size]  # the model can't take the others
    for token in added:
        text, index = token["content"], token["id"]
        if token["special"]:
            tokens[index], kinds[index] = text, TokenKind.UNKNOWN if text == model["unk_token"] else TokenKind.CONTROL
        elif is_byte_level or SPACE not in text or text not in model["vocab"]:  # or it is merged from spaces
            tokens[index], kinds[index] = text, TokenKind.USER_DEFINED

    if is_byte_level:
        _add_byte_level(found, model, steps)
    else:
        _add_sentencepiece(found, model, steps, tokens, kinds)
    found.values |= {"ggml.tokens": tokens, "ggml.token_type": list(map(int, kinds))}
    _add_special_tokens(found, tokenizer, size, generation)
    _check_stripping(found, added)
    _add_templates(found, tokenizer.chat_template or {})
    return found


def _steps(section: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if section is not None and section["type"] == "Sequence":
        for step in section.get("normalizers", section.get("pretokenizers")):
            yield from _steps(step)
    elif section is not None:
        yield section


def _unknown(step: Mapping[str, Any]) -> Exception:
    return undescribed(f"a tokenizer with the step {json.dumps(step):.200}")


def _add_byte_level(found: Vocabulary, model: Mapping[str, Any], steps: Sequence[Mapping[str, Any]]) -> None:
    patterns = []
    for step in steps:
        match step:
            case {"type": "NFC"}:
                found.values["ggml.normalizer.nfc"] = True
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}} if (step["behavior"], step["invert"]) in (
                ("Isolated", False),
                ("Removed", True),
            ):
                patterns.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                patterns += [GPT2_PATTERN] if step["use_regex"] else []
            case _:
                raise _unknown(step)
    skips = bool(model.get("ignore_merges"))
    if (name := next((name for name, known in PRE_TOKENIZERS.items() if known == (patterns, skips)), None)) is None:
        raise undescribed(f"a tokenizer that splits text by {patterns!s:.200}, with ignore_merges={skips}")
    if not model["merges"]:
        raise undescribed("a byte-level tokenizer that has no merges")
    found.values |= {"ggml.model": "gpt2", "ggml.pre": name, "ggml.merges": list(map(" ".join, model["merges"]))}


def _add_sentencepiece(
    found: Vocabulary,
    model: Mapping[str, Any],
    steps: Sequence[Mapping[str, Any]],
    tokens: Sequence[str],
    kinds: Sequence[TokenKind],
) -> None:
    """llama.cpp joins any two neighbours that make a token, the one with the highest score first."""
    replaces, prefixes = False, False
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                replaces = True
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefixes = True
            case {"type": "Split", "pattern": {"String": " "}} if replaces:  # none is left to split at
                pass
            case {"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": scheme}:
                replaces, prefixes = True, prefixes or scheme != "never"
                if scheme != "never":
                    found.warnings.append(
                        "llama.cpp puts a space before all text, as SentencePiece does. transformers leaves it out "
                        f"if there is one already{' and after a special token' * (scheme == 'first')}, so there "
                        "their tokens differ by a space."
                    )
            case _:
                raise _unknown(step)
    if not (replaces and model["byte_fallback"]) or model.get("ignore_merges"):
        raise undescribed("a BPE tokenizer that is neither byte-level nor SentencePiece's with byte fallback")

    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    merges = set(map(tuple, model["merges"]))
    normal = {text for text, kind in zip(tokens, kinds, strict=True) if kind == TokenKind.NORMAL}
    for text in filter(normal.__contains__, tokens):
        for pair in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
            if pair not in merges and normal.issuperset(pair):
                raise undescribed(f"a tokenizer that has the token {text!r:.80} and no merge of it from {pair!s:.80}")
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    found.values |= {
        "ggml.model": "llama",
        "ggml.pre": "default",
        "ggml.scores": scores,
        "ggml.add_space_prefix": prefixes,
    }


def _add_special_tokens(found: Vocabulary, tokenizer: Any, size: int, generation: GenerationConfig) -> None:
    plain, whole = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    start = whole.index(plain[0])
    before, after = whole[:start], whole[start + len(plain) :]
    if len(before) > 1 or len(after) > 1:
        raise undescribed("a tokenizer that adds several tokens to one end of a text")
    stated = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    starts, stops, unknown, padding = (
        [index for index in dict.fromkeys(ids) if isinstance(index, int) and 0 <= index < size]
        for ids in (
            [*before, tokenizer.bos_token_id, generation.bos_token_id],
            [*after, tokenizer.eos_token_id, *stated],
            [tokenizer.unk_token_id],
            [tokenizer.pad_token_id],
        )
    )
    if not stops:  # llama.cpp would take an ordinary token for it
        raise undescribed("a model with no token that ends a text")
    # llama.cpp stops at the ends of a text, of a turn and of a message, and Ollama at each token of a list.
    named = {
        "bos": starts or stops,
        "eos": stops,
        "eot": stops[1:],
        "eom": stops[2:],
        "unknown": unknown,
        "padding": padding,
    }
    found.values |= {f"ggml.{name}_token_id": ids[0] for name, ids in named.items() if ids}
    found.values |= {"ggml.add_bos_token": bool(before), "ggml.add_eos_token": bool(after)}
    if len(stops) > 1:
        found.values["ggml.eos_token_ids"] = stops
    if others := tokenizer.convert_ids_to_tokens(stops[3:]):
        found.warnings.append(f"llama.cpp takes three tokens that end an answer. Give it {others} as stops.")


def _check_stripping(found: Vocabulary, added: Sequence[Mapping[str, Any]]) -> None:
    texts, right, other = (
        {token["content"] for token in added if any(map(token.get, keys))}
        for keys in (["content"], ["rstrip"], ["lstrip", "single_word"])
    )
    found.strips_like_phi3 = texts >= {*PHI3_KEEPS_SPACES, PHI3_END} and right == texts - PHI3_KEEPS_SPACES
    if other or (right and not found.strips_like_phi3):
        found.warnings.append(
            f"llama.cpp keeps the spaces beside tokens such as {min(other or right)!r:.80}, which transformers drops. "
            "Put none there in a prompt."
        )


def _add_templates(found: Vocabulary, templates: str | Mapping[str, str]) -> None:
    named = {"default": templates} if isinstance(templates, str) else templates
    others = {re.sub(r"[^a-zA-Z0-9]", "_", name): text for name, text in sorted(named.items()) if name != "default"}
    found.values |= {f"chat_template.{name}": text for name, text in others.items()}
    if others:
        found.values["chat_templates"] = list(others)
    if "default" in named:
        found.values["chat_template"] = named["default"]
