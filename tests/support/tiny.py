"""Tiny random models with a byte-level tokenizer, made without the network."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
SETTINGS = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SIZES = ("head_dim", "num_key_value_heads")


def tiny_tokenizer(adds_bos=False):
    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def tiny_model(model_type="llama", **settings):
    """A size of None is left to the model."""
    settings = {key: value for key, value in {**SETTINGS, **settings}.items() if value is not None or key not in SIZES}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return with_outliers(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)))


@torch.no_grad()
def with_outliers(model):
    """Unlike a fresh model, it has biases, and norms that make some channels much larger than others."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.7 * parameter.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            parameter.normal_(std=0.1)
        elif "attn.q_norm" not in name and "attn.k_norm" not in name:  # large ones would make attention chaotic
            parameter.add_(torch.randn_like(parameter).mul(0.7).exp() - 1)
    return model.eval()


def save_tiny(folder, model=None):
    (model or tiny_model()).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def prose(seed, words=400):
    vocabulary = ["the", "a", "river", "stone", "ran", "quietly", "under", "bridge,", "and", "of", "1984", "café.\n"]
    return " ".join(random.Random(seed).choices(vocabulary, k=words))


def token_ids(samples, length, seed=0):
    return torch.randint(3, 259, (samples, length), generator=torch.Generator().manual_seed(seed))
