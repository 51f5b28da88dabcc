"""The quantizer. `pipeline.quantize` is the way in, and docs/internals/solver.md explains the method."""
