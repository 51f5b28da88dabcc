from support.model_fixtures import checkpoint, quantized, source, text_file  # noqa: F401
