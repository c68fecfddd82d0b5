"""Keeps the allocator from returning memory to the system between training steps."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4


@contextmanager
def retain_allocated_memory() -> Iterator[None]:
    """Disable glibc's mmap call for each large tensor, whose page faults can take a third of a training step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # Any mallopt call disables glibc's dynamic thresholds, so set them to the maximum that they could reach.
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_MMAP_MAX, 65536)
        libc.malloc_trim(0)
