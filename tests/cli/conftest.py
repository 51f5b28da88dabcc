from functools import partial

import pytest
from support.checkpoints import contents
from support.model_fixtures import checkpoint, quantized, source, text_file  # noqa: F401

from awq.cli import main
from awq.support import progress


@pytest.fixture
def awq(capsys, monkeypatch):
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, disable=False))  # whatever TQDM_DISABLE said

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def refused(awq, tmp_path):
    """The command must fail with one message, print no result, and change no file."""

    def run(*arguments, status=1):
        before = contents(tmp_path)
        found, out, err = awq(*arguments)
        assert (found, out, err.count("awq: error:")) == (status, "", 1)
        assert contents(tmp_path) == before
        message = err.splitlines()[-1]
        assert message.startswith("awq: error:")
        return message

    return run
