"""The errors that a user can act on. Each message names the cause and the fix."""

from awq.support.messages import inert

# What torch's allocators say: the GPU's, then the CPU's on POSIX and on Windows, which raise plain RuntimeErrors.
_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "not enough memory")


class AWQError(Exception):
    """Base of every error that awq raises on purpose."""

    def __str__(self) -> str:
        return inert(super().__str__())  # it may quote a name from an untrusted file


class InputError(AWQError, ValueError):
    """An argument, setting, tensor or text file can't be used."""


class CheckpointError(AWQError):
    """A model can't be found, read or written."""


class KernelError(AWQError, RuntimeError):
    """A native kernel didn't load or didn't launch."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # by name: torch isn't imported
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
