"""Tiny random models that are no plain language models, and the files that go with them."""

import json
import wave

import torch
import transformers
from support.tiny import SETTINGS, tiny_tokenizer, with_outliers
from tokenizers import processors
from transformers import AutoConfig

_BERT = {key: value for key, value in SETTINGS.items() if key not in ("head_dim", "num_key_value_heads")}
_TOKENS = {"vocab_size": 264, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_T5 = {**_TOKENS, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
_HALF = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
_HALVES = {**_TOKENS, "d_model": 64, **{f"{x}coder_{key}": size for x in ("en", "de") for key, size in _HALF.items()}}
_WHISPER = {**_HALVES, "max_source_positions": 50, "max_target_positions": 24, "begin_suppress_tokens": None}
# By name: the model's type, the class that loads it, and its settings.
MODELS = {
    "embedder": ("bert", "AutoModel", _BERT),
    "decoder embedder": ("qwen3", "AutoModel", {**SETTINGS, "tie_word_embeddings": False}),
    "reranker": ("bert", "AutoModelForSequenceClassification", {**_BERT, "num_labels": 1}),
    "reward": ("llama", "AutoModelForSequenceClassification", {**SETTINGS, "num_labels": 1, "pad_token_id": None}),
    "classifier": ("roberta", "AutoModelForSequenceClassification", {**_BERT, "num_labels": 3}),
    "entailment": ("bart", "AutoModelForSequenceClassification", {**_HALVES, "num_labels": 3}),
    "tagger": ("bert", "AutoModelForTokenClassification", _BERT),
    "filler": ("bert", "AutoModelForMaskedLM", _BERT),
    "answerer": ("bert", "AutoModelForQuestionAnswering", _BERT),
    "t5": ("t5", "AutoModelForSeq2SeqLM", {**_T5, "feed_forward_proj": "gated-gelu"}),
    "bart": ("bart", "AutoModelForSeq2SeqLM", _HALVES),
    "whisper": ("whisper", "AutoModelForSpeechSeq2Seq", _WHISPER),
}


def build(name):
    model_type, auto, settings = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return with_outliers(getattr(transformers, auto).from_config(AutoConfig.for_model(model_type, **settings)))


def framing_tokenizer():
    """It puts special tokens around one text or two, as BERT's does."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>", "sep_token": "</s>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def save(name, folder):
    (model := build(name)).save_pretrained(folder)
    framing_tokenizer().save_pretrained(folder)
    if name == "whisper":
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return model


def add_pooling(folder, mode):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))


def record(path, hertz, rate=22_050, channels=2, seconds=1.0):
    """A tone, as a WAV file."""
    tone = (torch.arange(int(rate * seconds)) * 2 * torch.pi * hertz / rate).sin() * 2**14
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(tone.short().repeat_interleave(channels).numpy().tobytes())
