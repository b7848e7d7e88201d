"""A file's contents as they were when it was read, kept out of memory where that is possible.

On Linux, a large file is copied to a file without a name, which is mapped and goes with the
mapping. The copy is only ever on the original's own file system, so that its contents reach no disk
that did not hold them already.
"""

import mmap
import os
import sys
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from weldnn.core.system import system

LEAST_MAPPED_BYTES = 4 * 2**20
_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")


class Snapshot:
    """Nothing that later happens to the file changes `contents`."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._copy = _mapped_copy(file.fileno(), path)
            self.contents: bytes | mmap.mmap = self._copy or _in_memory(file)

    def release(self) -> None:
        """Take mapped pages out of this process's memory. They come back when they are read."""
        if sys.platform == "linux" and self._copy:
            with suppress(OSError):  # as in a process that locks its memory
                self._copy.madvise(mmap.MADV_DONTNEED)


def _in_memory(file: BufferedReader) -> bytes | mmap.mmap:
    """A large file is read into huge pages, which is several times quicker."""
    if (nbytes := os.fstat(file.fileno()).st_size) >= LEAST_MAPPED_BYTES:
        with suppress(OSError):
            pages = system.map_pages(nbytes, huge=True)
            if len(pages) == file.readinto(pages) == nbytes:
                return pages
        file.seek(0)
    return file.read()


def _mapped_copy(original: int, path: Path) -> mmap.mmap | None:
    status = os.fstat(original)
    if sys.platform != "linux" or status.st_size < LEAST_MAPPED_BYTES:
        return None
    # The file's own folder comes last, since a program may be watching it for changes.
    for folder in Path("/var/tmp"), Path("/tmp"), path.resolve().parent:
        with suppress(OSError):
            if folder.stat().st_dev == status.st_dev and _is_on_disk(status.st_dev):
                return _copy_into(folder, original, status.st_size)
    return None


def _copy_into(folder: Path, original: int, nbytes: int) -> mmap.mmap | None:
    """None if free space or descriptors are scarce. A mapping holds a descriptor."""
    assert sys.platform == "linux"
    flags, space = os.O_TMPFILE | os.O_EXCL | os.O_RDWR, os.statvfs(folder)
    copy, done = os.open(folder, flags, 0o600), 0
    try:
        if 4 * nbytes > space.f_bavail * space.f_frsize or 4 * copy > os.sysconf("SC_OPEN_MAX"):
            return None
        while count := os.copy_file_range(original, copy, nbytes - done, done, done):
            done += count
        return mmap.mmap(copy, nbytes, access=mmap.ACCESS_READ) if done == nbytes else None
    finally:
        os.close(copy)


def _is_on_disk(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = map(str.split, Path("/proc/self/mountinfo").read_text("latin-1").split("\n")[:-1])
    return not any(m[2] == number and m[m.index("-") + 1] in _IN_MEMORY for m in mounts)
