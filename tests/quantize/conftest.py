import pytest
from support.model_fixtures import checkpoint, quantized, source, text_file  # noqa: F401


@pytest.fixture(autouse=True)
def brief_learning(monkeypatch):
    """Tiny factors need few steps, and each takes as long as a large one's."""
    monkeypatch.setattr("awq.quantize.solve.rotate.flatquant.STEPS", 40)
