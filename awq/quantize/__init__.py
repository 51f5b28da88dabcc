"""The quantizer. docs/quality.md explains the method. `loop` runs it, for `job` on disk and for `in_memory`."""
