"""The errors that a user can act on. Each message names the cause and the fix."""


class AWQError(Exception):
    """Base of every error that awq raises on purpose."""


class InputError(AWQError, ValueError):
    """An argument, setting, tensor or text file can't be used."""


class CheckpointError(AWQError):
    """A model can't be found, read or written."""


class KernelError(AWQError, RuntimeError):
    """A native kernel didn't load or didn't launch."""
