import pytest
from support.model_fixtures import checkpoint, quantized, source, text_file  # noqa: F401


@pytest.fixture
def said(caplog):
    """The engine's warnings so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("awq.engine")]
