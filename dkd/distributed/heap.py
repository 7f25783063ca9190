"""Controls when glibc gives freed memory back to the system. With another C library, the settings do nothing."""

import ctypes
import mmap

_LIBC = ctypes.CDLL(None)

# These are the numbers of `mallopt`'s parameters, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_DEFAULT_MMAP_MAX = 1 << 16
_LARGE_BLOCK_BYTES = 1 << 20


def keep_freed_memory() -> None:
    """Makes this process keep all the memory that it frees, for reuse.

    It suits loaders, and training on a CPU, where the system would otherwise map and zero each step's tensors afresh.
    """
    _mallopt(_M_MMAP_MAX, 0)  # Every block comes from the heap, and none is mapped by itself.
    _mallopt(_M_TRIM_THRESHOLD, -1)  # The heap never shrinks.


def free_large_blocks_at_once() -> None:
    """Makes this process map each large block by itself, so that freeing the block returns it to the system.

    It suits ZeRO-3. The weights that it makes, gathers and frees would leave holes in the heap, which only grows.
    """
    _mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    _mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    _mallopt(_M_TRIM_THRESHOLD, 16 * _LARGE_BLOCK_BYTES)  # The heap shrinks once so much is free at its top.
    return_freed_memory()


def return_freed_memory() -> None:
    """Gives the heap's free pages back to the system now."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def discard_pages(address: int, size: int) -> None:
    """Frees the whole pages of an allocated block. The block keeps its address, but loses its contents."""
    start = address + -address % mmap.PAGESIZE  # This rounds up to a page's start.
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _mallopt(parameter: int, value: int) -> None:
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(parameter, value)
