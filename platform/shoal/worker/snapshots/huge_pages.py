"""Maps a snapshot's buffer in huge pages.

With small ones, each GiB adds a twentieth of a second to a killed worker's exit, and as much again
to its successor's restore. Linux gives shared memory huge pages only when asked in this way.
"""

import ctypes
import mmap
import os
import sys

import numpy as np

_HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25  # Python's `mmap` has neither


def map_file(descriptor: int) -> np.ndarray:
    """Returns the file's bytes. Where the kernel has no huge pages to give, small ones serve."""
    if sys.platform != "linux":
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    size, libc = os.fstat(descriptor).st_size, ctypes.CDLL(None, use_errno=True)
    # Only an aligned address will do. The file replaces part of this range, and goes with it.
    reserved = np.frombuffer(mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    data = reserved[-reserved.ctypes.data % _HUGE_PAGE :][:size]
    where = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(size)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    libc.mmap.restype = ctypes.c_void_p
    if libc.mmap(*where, access, flags, descriptor, ctypes.c_long(0)) != data.ctypes.data:
        raise OSError(ctypes.get_errno(), "cannot map a snapshot's buffer")
    data[::_HUGE_PAGE].max()  # the kernel passes over a range in which it has no page yet
    libc.madvise(*where, _MADV_COLLAPSE)
    return data
