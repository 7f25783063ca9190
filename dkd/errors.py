"""The failures that end a command with a message instead of a traceback."""

_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Failure(Exception):
    """The work could not continue. The message says why, and what was kept."""

    exit_code = 1
    label = "error"
    """The word that is printed before the message."""
    is_shared = False
    """Whether every rank raises this failure, so that no rank is left waiting for another."""


class UserError(Failure):
    """The user can put this right. The message names the file, the place in it, and the remedy."""

    exit_code = 2


class Stopped(Failure):
    """A job was asked to stop by a signal, and has stopped. Its exit code is the one that a shell gives that signal."""

    label = "stopped"
    is_shared = True

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def first_line(error: Exception) -> str:
    """Returns the first line of a library's error, to quote in a message."""
    return str(error).strip().partition("\n")[0]


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that the host or a GPU ran out of memory.

    PyTorch raises a plain `RuntimeError` for the host's memory, as NCCL and cuBLAS do for a GPU's.
    """
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, RuntimeError):
        return any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)
    return False
