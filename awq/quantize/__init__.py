"""The quantizer. docs/quantize.md explains the method; `pipeline` runs it."""
