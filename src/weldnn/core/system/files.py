"""Writes files atomically, so that a failure leaves the old contents in place."""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from weldnn.core.errors import ArgumentError

TEMPORARY_NAME = re.compile(r"\.weldnn-[0-9a-f]{16}\.tmp")
"""The name of a file while it is being written. Only a killed process leaves one behind."""
_ABANDONED_AFTER = 3600  # seconds


def refuse_to_overwrite(option: str, output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is one of `inputs`, by any spelling or link. `option` names the output."""
    for path in inputs if output.exists() else ():
        if path.exists() and path.samefile(output):
            raise ArgumentError(f"{option} would overwrite the input {path}")


def write_output(path: Path, contents: bytes | memoryview) -> None:
    """Write a user's file. An existing one keeps its permissions, and a link to it stays a link."""
    if path.exists() and not path.is_file():  # a pipe or a device, which has nothing to lose
        path.write_bytes(contents)
        return
    with _staged_output(path, contents) as (temporary, target):
        temporary.replace(target)


def write_outputs(files: Mapping[Path, bytes | memoryview]) -> None:
    """Write a user's files that belong together. After a failure, all are as they were.

    The old ones all go before a new one comes, so not even a killed process leaves a mixed set.
    """
    with ExitStack() as stack:
        staged = []
        for path, contents in files.items():
            if path.exists() and not path.is_file():
                raise ArgumentError(f"{path} is in the way, and is no regular file")
            staged.append(stack.enter_context(_staged_output(path, contents)))
        old = [(t, stack.enter_context(_temporary_beside(t))) for _, t in staged if t.exists()]
        with ExitStack() as undo:
            for source, destination in old + staged:
                undo.callback(_move_back, source, destination)
                source.replace(destination)
            undo.pop_all()


def write_atomically(path: Path, contents: bytes | memoryview, mode: int | None) -> None:
    """Write a temporary file and rename it to `path`. A `mode` of None leaves it to the umask."""
    with _temporary_beside(path) as temporary:
        _create(temporary, contents, mode, is_durable=False)
        temporary.replace(path)


@contextmanager
def _staged_output(path: Path, contents: bytes | memoryview) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary file with these contents, and the file that it is to replace."""
    target = Path(os.path.realpath(path))
    with suppress(OSError):
        for file in target.parent.glob(".weldnn-*"):
            if (
                TEMPORARY_NAME.fullmatch(file.name)
                and file.stat().st_mtime < time.time() - _ABANDONED_AFTER
            ):
                file.unlink()
    try:
        mode = None
        if path.exists():
            path.open("ab").close()  # raises if it is write-protected, which a rename would ignore
            mode = stat.S_IMODE(path.stat().st_mode)
        with _temporary_beside(target) as temporary:
            _create(temporary, contents, mode, is_durable=True)
            yield temporary, target
    except OSError as error:
        is_named = error.filename and not TEMPORARY_NAME.search(error.filename)
        raise OSError(
            error.errno, error.strerror, error.filename if is_named else str(path)
        ) from None


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """Yield a new name in the same folder, and in the end delete any file of that name."""
    temporary = path.with_name(f".weldnn-{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _create(
    path: Path, contents: bytes | memoryview, mode: int | None, *, is_durable: bool
) -> None:
    first_mode = 0o666 if mode is None else mode
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
        file.write(contents)
        if is_durable:
            file.flush()
            os.fsync(file.fileno())
    if mode is not None:
        with suppress(OSError):  # undoes the umask, on a file system that has permissions
            path.chmod(mode)


def _move_back(source: Path, destination: Path) -> None:
    if not source.exists():
        destination.replace(source)
