"""4-bit activation-aware quantization for language models."""
