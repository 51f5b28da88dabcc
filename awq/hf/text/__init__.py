"""Tokenizers, chat templates and samples of tokens."""
