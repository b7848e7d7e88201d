"""Data and checks that many tests share."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None)


def guarded(values, *, at_end=True):
    """A copy of `values` between two unreadable pages, touching the later or the earlier one."""
    values = np.asarray(values)
    pages = -(-max(values.nbytes, 1) // mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    for page in (0, pages + 1):
        guard = ctypes.c_void_p(start + page * mmap.PAGESIZE)
        assert _libc.mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    offset = (pages + 1) * mmap.PAGESIZE - values.nbytes if at_end else mmap.PAGESIZE
    array = np.frombuffer(memory, values.dtype, values.size, offset).reshape(values.shape)
    array[...] = values
    return array


def signed(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def small_integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def assert_close(actual, expected, tolerance=2e-5):
    """The largest error is within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    if expected.size:
        error, largest = np.abs(actual - expected).max(), np.abs(expected).max()
        assert error <= tolerance * largest, f"error {error:.3g} beside values to {largest:.3g}"
