"""The failures that end a command with a message instead of a traceback."""


class Failure(Exception):
    """Work that could not continue. The message says why, and what was kept."""

    exit_code = 1
    label = "error"
    is_shared = False
    """Whether every rank has it."""


class UserError(Failure):
    """Something that the user can put right. The message names the file, the place and the remedy."""

    exit_code = 2


class Stopped(Failure):
    """A job that was asked to stop, and has. It exits as a shell reports an end by that signal."""

    label = "stopped"
    is_shared = True

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


def first_line(error: Exception) -> str:
    """The gist of a library's error, to quote in a message."""
    return str(error).strip().partition("\n")[0]


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch raises a plain `RuntimeError` for the host's memory, as NCCL and cuBLAS do for a GPU's."""
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
