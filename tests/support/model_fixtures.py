"""Fixtures for tests of whole models."""

import shutil

import pytest
from support.checkpoints import quantized_model
from support.tiny import prose, save_tiny


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny Llama with its tokenizer. Read only."""
    return save_tiny(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def quantized(source, tmp_path_factory):
    """The source, quantized. Read only."""
    folder = tmp_path_factory.mktemp("quantized")
    quantized_model(source).save_quantized(folder)
    return folder


@pytest.fixture
def checkpoint(quantized, tmp_path):
    """A copy of the quantized model to edit."""
    return shutil.copytree(quantized, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(prose(0).encode())
    return path
