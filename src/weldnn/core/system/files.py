"""Writes files atomically, so that a failure leaves the old contents in place."""

import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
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
        write_atomically(target, contents, mode, is_durable=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_atomically(
    path: Path, contents: bytes | memoryview, mode: int | None, *, is_durable: bool = False
) -> None:
    """Write a temporary file and rename it to `path`. A `mode` of None leaves it to the umask."""
    temporary = path.with_name(f".weldnn-{os.urandom(8).hex()}.tmp")
    first_mode = 0o666 if mode is None else mode
    try:
        with open(
            temporary, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)
        ) as file:
            file.write(contents)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        if mode is not None:
            with suppress(OSError):  # undoes the umask, on a file system that has permissions
                temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
