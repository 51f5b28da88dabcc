"""GGUF, the file of llama.cpp: what it holds of a transformers model, and writing and reading one."""
