import pytest


@pytest.fixture
def said(caplog):
    """The engine's warnings so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("awq.engine")]
