"""Plumbing that knows nothing of quantization: messages, progress, sizes and free memory."""
