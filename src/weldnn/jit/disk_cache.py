"""Compiled objects and saved plans on disk. An entry is a checksum followed by its contents.

The cache only ever saves time. It is bypassed if an entry is damaged, if the folder cannot be
written or another user could write to it, and if weldnn's files differ from the running code.
"""

import os
import re
import sys
from _blake2 import blake2b
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from weldnn.core.concurrency.imports import import_whole
from weldnn.core.system import system
from weldnn.core.system.files import TEMPORARY_NAME, write_atomically
from weldnn.core.system.installation import installation, installed_version

BYTES_LIMIT = 256 * 2**20
UNUSABLE = (OSError, RuntimeError)  # RuntimeError: no home folder, or weldnn's files have changed
_CHECKSUM_BYTES = 32
_KEY_BYTES = 24
_ENTRY = re.compile("[0-9a-f]+")
_OBSOLETE = re.compile(r"[0-9a-f]{64}|tmp\w{8}")
"""Entries and temporary files of older versions, whose saved plans held weights."""
_GENERATOR_PACKAGES = ("core", "jit", "runtime", "kernels")
_PLANNER_PACKAGES = ("reference", "graph", "api.model", "onnx")
_BYTES_BETWEEN_PRUNINGS = 2**22


def folder() -> Path:
    root = os.environ.get("WELDNN_CACHE_DIR") or system.cache_folder()
    return Path(root).expanduser() / f"kernels-{system.user()}"


def key_for(description: str) -> str:
    """The key of an entry that depends only on `description` and on the kernel generator's code."""
    libraries = _llvmlite_version(), np.__version__
    return _key(f"{_generator_digest()}{libraries}{description}")


def covers(module: str) -> bool:
    """Whether this module is part of the kernel generator, whose digest is in every key."""
    return module.startswith(tuple(f"weldnn.{package}." for package in _GENERATOR_PACKAGES))


def read(key: str) -> bytes | None:
    with suppress(*UNUSABLE):
        path = _usable_folder() / key
        entry = path.read_bytes()
        checksum, image = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, image) and not system.is_open_to_others(path):
            return image
    return None


def write(key: str, image: bytes) -> None:
    with suppress(*UNUSABLE):
        home, entry = _usable_folder(), _checksum(key, image) + image
        _delete_leftovers(home)
        try:
            write_atomically(home / key, entry, 0o600)
        except FileNotFoundError:  # another process deleted the temporary file as a leftover
            write_atomically(home / key, entry, 0o600)
        # Listing the folder costs more than compiling, so prune at random, by the entry's size.
        if int(key, 16) % _BYTES_BETWEEN_PRUNINGS < len(image):
            prune()


def prune(limit: int = BYTES_LIMIT) -> None:
    """Delete the oldest entries until the rest fit."""
    kept = 0
    for status, path in sorted(_entries(), key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > limit:
            path.unlink(missing_ok=True)


def entry_sizes() -> list[int]:
    """The bytes of each entry. Raises one of `UNUSABLE` if the cache is bypassed."""
    return [status.st_size for status, _ in _entries()]


def _llvmlite_version() -> str:
    """Of the one that runs, or would."""
    running = getattr(sys.modules.get("llvmlite"), "__version__", None)
    return running or _installed_llvmlite()


@cache
def _installed_llvmlite() -> str:
    return installed_version("llvmlite") or import_whole("llvmlite").__version__


@cache
def _generator_digest() -> str:
    return _digest(_GENERATOR_PACKAGES)


@cache
def planner_digest() -> str:
    """A digest of the code that can change a model's plan, apart from the kernel generator."""
    return _digest(_PLANNER_PACKAGES)


def _digest(packages: tuple[str, ...]) -> str:
    """Their code's digest, which is kept for as long as the status of their files is the same."""
    status = installation.settled_status(packages)
    if status and (known := read(_key(status))):
        return known.decode()
    digest = installation.digest(packages)
    if status:
        write(_key(status), digest.encode())
    return digest


def _key(text: str) -> str:
    return blake2b(text.encode(), digest_size=_KEY_BYTES).hexdigest()


def _entries() -> list[tuple[os.stat_result, Path]]:
    return [(p.stat(), p) for p in _usable_folder().iterdir() if _ENTRY.fullmatch(p.name)]


@cache
def _delete_leftovers(home: Path) -> None:
    """Delete what killed writers and older versions have left, once in each process that writes."""
    for name in os.listdir(home):  # noqa: PTH208  (there are thousands)
        if TEMPORARY_NAME.fullmatch(name) or _OBSOLETE.fullmatch(name):
            with suppress(OSError):
                (home / name).unlink()


def _checksum(key: str, image: bytes) -> bytes:
    return blake2b(key.encode() + image, digest_size=_CHECKSUM_BYTES).digest()


def _usable_folder() -> Path:
    installation.verify()
    home = folder()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if system.is_open_to_others(home):
        raise PermissionError(f"{home} holds code to run, but is not private to this user")
    return home
