"""When glibc gives freed memory back to the system. With another C library, the settings do nothing."""

import ctypes
import mmap

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BLOCK, _GLIBC_MMAP_MAX = 1 << 20, 1 << 16
_LIBC = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """For loaders, and training on a CPU. Otherwise the system would map and zero each step's tensors afresh."""
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def free_large_blocks_at_once() -> None:
    """For ZeRO-3. The weights that it makes, gathers and frees would leave holes in the heap, which only grows."""
    _set({_M_MMAP_MAX: _GLIBC_MMAP_MAX, _M_MMAP_THRESHOLD: _LARGE_BLOCK, _M_TRIM_THRESHOLD: 16 * _LARGE_BLOCK})
    return_freed_memory()


def return_freed_memory() -> None:
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def discard_pages(address: int, size: int) -> None:
    """An allocated block keeps its address, loses its contents, and takes no memory until it is written again."""
    first, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        _LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)


def _set(options: dict[int, int]) -> None:
    if set_option := getattr(_LIBC, "mallopt", None):
        for option, value in options.items():
            set_option(option, value)
