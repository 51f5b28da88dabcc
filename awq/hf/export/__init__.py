"""Writing a transformers model as a checkpoint."""
