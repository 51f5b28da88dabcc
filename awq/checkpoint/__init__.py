"""A checkpoint's files: reading them without trust, and writing them whole. Nothing here imports transformers."""
