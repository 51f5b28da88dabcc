"""Tiny models with tokenizers that llama.cpp takes, and llama.cpp itself."""

import json
import re
import subprocess
from functools import cache
from typing import NamedTuple

import torch
from support.architectures import build
from support.tiny import SETTINGS, SPECIAL_TOKENS
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from awq.gguf.reader import GgufWeights
from awq.quantize.run.source import InMemory

AWKWARD = [
    "Hello,  world!   It's 1234567 o'clock; WE'LL see. I'M camelCaseWord HTTPServer",
    "a\n\n\n  b\r\n\tc \n",
    "x = [1, 22,  333];  // path/to/file.py:\n\n/next",
    "naïve café, Ünïcödé ½ ٣٤ 日本語のテキスト 한국어 Привет",
    "🙂👩‍👩‍👧 \u00a0\u2003zero\u200bwidth \x01\x7f",
    "trailing   ",
    "1",
    "",
]
WITH_SPECIAL = ["<s>a</s> b <pad>\nc", "</s></s>", "<s", "one <tool>two<tool> three", " leading", "   "]
# What published tokenizers split by, under llama.cpp's names.
_END = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _END
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
) + _END
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CONTRACTED = _TEKKEN.replace("{M}]+|", "{M}]+" + _SUFFIX + "|").replace("{M}]*|", "{M}]*" + _SUFFIX + "|")
PATTERNS = {
    "gpt-2": None,
    "smollm": None,
    "llama-bpe": _LLAMA,
    "smaug-bpe": _LLAMA,
    "qwen2": _LLAMA.replace("{1,3}", ""),
    "tekken": _TEKKEN,
    "gpt-4o": _CONTRACTED.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
}
VOCABULARY = 640
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "mixtral": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma2": {
        "query_pre_attn_scalar": 16,
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": (_GEMMA3 := {"query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 6}),
    "gemma3": {"text_config": {**SETTINGS, **_GEMMA3, "vocab_size": VOCABULARY}},
    "phi3": {},
    "gpt2": {"head_dim": None, "num_key_value_heads": None},
}


@cache
def _trained(is_byte_level):
    """With no splitting, so that merges cross every boundary at which a pre-tokenizer might cut."""
    core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = AWKWARD if is_byte_level else [text.replace(" ", "▁") for text in AWKWARD[:4]]
    special = SPECIAL_TOKENS if is_byte_level else [*SPECIAL_TOKENS, "<unk>", *(f"<0x{n:02X}>" for n in range(256))]
    pairs = [text[start : start + 2] for text in texts for start in range(len(text))]
    settings = {"vocab_size": VOCABULARY - 16, "initial_alphabet": alphabet, "special_tokens": special}
    core.train_from_iterator(texts + pairs, trainers.BpeTrainer(**settings, show_progress=False))
    model = json.loads(core.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def byte_level(name="gpt-2", adds_bos=False):
    vocabulary, merges = _trained(True)
    core = Tokenizer(
        models.BPE({**vocabulary, "Ġunmerged": len(vocabulary)}, merges, ignore_merges=name in ("llama-bpe", "tekken"))
    )
    steps = [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
    steps += [pre_tokenizers.Split(Regex(PATTERNS[name]), "isolated")] if PATTERNS[name] else []
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=not PATTERNS[name])]
    )
    core.normalizer, core.decoder = normalizers.NFC() if name == "qwen2" else None, decoders.ByteLevel()
    return _wrapped(core, adds_bos)


def sentencepiece(prefix):
    """As converted from SentencePiece: each way to split a token is a merge. `prefix` says who adds a first space."""
    vocabulary, _ = _trained(False)
    splits = ((text[:cut], text[cut:]) for text in vocabulary for cut in range(1, len(text)))
    merges = [pair for pair in splits if all(part in vocabulary for part in pair)]
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if prefix == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁")] if prefix == "normalizer" else []
        core.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    return _wrapped(core, True, unk_token="<unk>")


def _wrapped(core, adds_bos, **more):
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", **more}
    return PreTrainedTokenizerFast(tokenizer_object=core, **names)


def tiny(family="llama", **settings):
    return build(
        family, **{**({} if family == "gemma3" else {"vocab_size": VOCABULARY}), **FAMILIES[family], **settings}
    )


def save_source(folder, family="llama", tokenizer=None, dtype=torch.float32, **settings):
    model = tiny(family, **settings).to(dtype)
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    (tokenizer or byte_level("qwen2" if family.startswith("qwen") else "gpt-2")).save_pretrained(folder)
    return folder


def read_back(path, original):
    return GgufWeights(path, original, InMemory(original).load).load("", torch.device("cpu"))


class LlamaCpp(NamedTuple):
    quantizer: str
    probe: object

    def tokens(self, path, texts):
        lines = _output(self.probe, "tokens", path, given="".join(f"{text}\0" for text in texts).encode()).splitlines()
        return [list(map(int, line.split())) for line in lines]

    def stops(self, path):
        return list(map(int, _output(self.probe, "stops", path).split()))

    def logits(self, path, ids):
        found = bytearray(_output(self.probe, "logits", path, *ids.flatten().tolist()))
        return torch.frombuffer(found, dtype=torch.float32).view(*ids.shape, -1)

    def chosen_types(self, path, mix, importance):
        command = [self.quantizer, "--dry-run", "--imatrix", importance, path, mix]
        log = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stderr
        return {name: kind.upper() for name, kind in re.findall(r"\] (\S+) +- \[.*-> .*\((\w+)\)", log)}

    def requantized(self, path, kind):
        _output(self.quantizer, "--allow-requantize", path, out := path.with_name(f"as-{kind}.gguf"), kind, 1)
        return out


def _output(*command, given=b""):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    return done.stdout
