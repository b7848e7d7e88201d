"""Aligned memory on huge pages, kept for reuse because fresh pages cost more than most kernels."""

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np
from numpy.typing import DTypeLike

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.integers import round_up
from weldnn.core.system import system
from weldnn.core.target import CACHE_LINE
from weldnn.runtime.regions import dense_strides

HUGE_PAGE = 2 * 2**20
RECYCLED_BYTES, RECYCLED_BLOCKS = 2 * 2**30, 256
_SMALL_BYTES = 64 * 2**10  # below this the C allocator reuses memory well enough
_SLAB_BYTES = 16 * 2**20
_SLACK = 1.5


_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_words_after_header = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_ssize_t))


def address_of(array: Array) -> int:
    """`array.ctypes.data`, ten times sooner: in NumPy's C ABI it follows the object's header."""
    assert isinstance(array, np.ndarray)
    return _words_after_header[id(array) // _WORD]  # type: ignore[no-any-return]


def array_at(address: int, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
    """An array in memory that the caller keeps alive. `strides` are in elements."""
    first = np.ctypeslib.as_array((ctypes.c_uint8 * dtype.itemsize).from_address(address))
    steps = [stride * dtype.itemsize for stride in strides or dense_strides(shape)]
    return np.lib.stride_tricks.as_strided(first.view(f"u{dtype.itemsize}"), shape, steps).view(
        dtype
    )


class Pages:
    """Pages of this process's own, which a forked child does not share.

    Unless it is `all_huge`, a short end lies on small pages, which take memory only where used.
    """

    def __init__(self, nbytes: int, *, all_huge: bool = True) -> None:
        alignment = _page_size(nbytes)
        self.nbytes = round_up(nbytes, alignment)
        try:
            self._pages = system.map_pages(self.nbytes + alignment, huge=alignment == HUGE_PAGE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self._offset = -start % alignment
        self.address = start + self._offset
        if not all_huge and nbytes > HUGE_PAGE and 0 < nbytes % HUGE_PAGE <= HUGE_PAGE // 2:
            system.keep_pages_small(self._pages, self._offset + self.nbytes - HUGE_PAGE)

    def new_array(self) -> Array:
        """The block's bytes. This array is the `base` of all its views, and keeps the pages."""
        return np.frombuffer(self._pages, np.uint8, self.nbytes, self._offset)


def _page_size(nbytes: int) -> int:
    return HUGE_PAGE if nbytes >= HUGE_PAGE // 2 else mmap.PAGESIZE


class _Loan:
    __slots__ = ("block", "borrower", "nbytes")

    def __init__(self, block: Pages, borrower: Array) -> None:
        self.block, self.nbytes, self.borrower = block, block.nbytes, weakref.ref(borrower)


class Recycler:
    """Remembers the blocks that it lent last, and lends one again once its array has died.

    Nothing is given back, so there is no finalizer to swallow an interrupt, and no lock. A block
    that is forgotten, or outlives its recycler, goes to the system with its array.
    """

    def __init__(self) -> None:
        self._loans: list[_Loan] = []  # the latest first
        self._peak = 0

    def empty(
        self, shape: Sequence[int], dtype: DTypeLike = np.float32, strides: Shape | None = None
    ) -> Array:
        """Like `np.empty`. A large array is page-aligned, and its memory is reused once it dies.

        `strides` are in bytes, and leave no gaps.
        """
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self.lend(nbytes)[0] if nbytes >= _SMALL_BYTES else None
        return np.ndarray(shape, dtype, memory, 0, strides if nbytes else None)

    def allocator(self, shape: Shape, dtype: DType, strides: Shape) -> Callable[[], Array]:
        """`empty` with these arguments, which for a small array is a call of NumPy alone."""
        if 0 < math.prod(shape) * dtype.itemsize < _SMALL_BYTES:
            return lambda: np.ndarray(shape, dtype, None, 0, strides)
        return partial(self.empty, shape, dtype, strides)

    def lend(self, nbytes: int, *, for_one_run: bool = False) -> tuple[Array, int]:
        """At least so many bytes, for as long as the array lives, and their aligned address.

        What is needed only `for_one_run` may be an idle block of any size.
        """
        if nbytes < _SMALL_BYTES:
            array = np.empty(_SMALL_BYTES + CACHE_LINE, np.uint8)
            address = address_of(array)
            skipped = -address % CACHE_LINE
            return array[skipped:], address + skipped
        largest = math.inf if for_one_run else max(nbytes * _SLACK, nbytes + _page_size(nbytes))
        for loan in self._loans:
            if loan.borrower() is None and nbytes <= loan.nbytes <= largest and self._forget(loan):
                block = loan.block
                break
        else:
            block = Pages(nbytes, all_huge=for_one_run)
            if block.nbytes > RECYCLED_BYTES:
                return block.new_array(), block.address
            self._make_room(block.nbytes)
        array = block.new_array()
        self._loans.insert(0, _Loan(block, array))
        return array, block.address

    def _forget(self, loan: _Loan) -> bool:
        """Of the threads that try this at once, one succeeds."""
        try:
            self._loans.remove(loan)
        except ValueError:
            return False
        return True

    def _make_room(self, nbytes: int) -> None:
        """Keep all blocks together near the most that was ever in use. Idle ones go first."""
        loans = self._loans[::-1]
        idle = [loan for loan in loans if loan.borrower() is None]
        total = nbytes + sum(map(_nbytes, loans))
        self._peak = max(self._peak, total - sum(map(_nbytes, idle)))
        allowed = min(self._peak * _SLACK + 4 * HUGE_PAGE, RECYCLED_BYTES)
        for loan in idle + loans:
            if total <= allowed and len(self._loans) < RECYCLED_BLOCKS:
                break
            if self._forget(loan):
                total -= loan.nbytes


_nbytes = attrgetter("nbytes")
shared_recycler = Recycler()
"""For all but models, whose memory goes when they do."""
empty = shared_recycler.empty


class Slabs:
    """Lays long-lived arrays end to end, so that small ones share huge pages too.

    A slab lasts as long as any array in it, so use one `Slabs` for arrays that are made together.
    """

    def __init__(self, recycler: Recycler | None = None) -> None:
        self._recycler = recycler
        self._rest: Array = np.empty(0, np.uint8)
        self._total = 0

    def empty(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        nbytes = round_up(max(math.prod(shape), 1) * np.dtype(dtype).itemsize, CACHE_LINE)
        if nbytes > self._rest.size:
            # Doubling keeps a lone layer small; pages that stay untouched cost nothing.
            size = max(nbytes, min(2 * self._total, _SLAB_BYTES))
            self._rest = self._recycler.lend(size)[0] if self._recycler else Pages(size).new_array()
        place, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        self._total += nbytes
        return np.ndarray(shape, dtype, place)
