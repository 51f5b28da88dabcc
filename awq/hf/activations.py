"""Which of torch's and transformers' activation modules the kernels compute."""

_KINDS = {  # by class name
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def kernel_activation(module: object) -> str | None:
    """The ops' name for the module's function, or None if no kernel computes it."""
    kind = type(module)
    return _KINDS.get(kind.__name__) if kind.__module__.startswith(("torch.", "transformers.")) else None
