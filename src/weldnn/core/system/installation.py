"""Identifies the code that this process runs, for the keys of the disk cache.

Modules are imported lazily, and their files can be replaced at any time. So each file's status is
noted when weldnn is imported, and a digest counts only while the files that it read, and those of
all modules imported so far, still had that status.
"""

# ruff: noqa: PTH116, PTH123  (a Path for each of some hundred files would slow every start)

import os
import sys
import time
from _blake2 import blake2b  # as hashlib does, which also takes milliseconds to load OpenSSL
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, all_suffixes
from importlib.util import find_spec, source_hash
from pathlib import Path

from weldnn.core.concurrency.imports import import_whole

_ROOT = str(Path(__file__).parents[2])
_UNCHECKED_HASH = 1  # the flags of bytecode that Python runs whatever its source says

_SETTLING_TIME = 3 * 10**9  # nanoseconds. File systems count time in steps of up to 2 seconds.

_Status = tuple[int, ...]


class Installation:
    """A snapshot of weldnn's files: its sources or bytecode, or the archive that holds them."""

    def __init__(self) -> None:
        self._modules = dict(_module_files())
        self._files_of: dict[str, list[str]] = {}
        for file, name in self._modules.items():
            self._files_of.setdefault(name, []).append(file)
        self._archives = [str(Path(file).absolute()) for file in _archives()]
        self._statuses = {file: _status(file) for file in (*self._modules, *self._archives)}
        self._time = time.time_ns()
        self._checked: dict[str, ModuleSpec] = {}
        self._mismatch = "" if self._statuses else "weldnn's code comes from no file"

    def files(self, packages: tuple[str, ...]) -> list[str]:
        """The files that hold the code of these subpackages."""
        prefixes = tuple(f"weldnn.{package}." for package in packages)
        own = (file for file, name in self._modules.items() if f"{name}.".startswith(prefixes))
        return [*sorted(own), *self._archives]

    def digest(self, packages: tuple[str, ...]) -> str:
        """A digest of these subpackages' code. It is valid only if `verify` then passes."""
        digests = (self._read_unchanged(file) for file in self.files(packages))
        return blake2b(b"".join(digests)).hexdigest()

    def settled_status(self, packages: tuple[str, ...]) -> str | None:
        """A text that stays the same only as long as these subpackages' files do.

        None if one is so new that it could change again without getting a later time.
        """
        statuses = {file: self._statuses[file] for file in self.files(packages)}
        before = self._time - _SETTLING_TIME
        is_settled = all(status and max(status[1:3]) < before for status in statuses.values())
        return repr(statuses) if is_settled else None

    def digest_of_external(self, file: str) -> str | None:
        """A digest of a source file outside weldnn, or None if it changed after the snapshot."""
        with suppress(OSError):
            digest, status = blake2b(Path(file).read_bytes()), Path(file).stat()
            if max(status.st_mtime_ns, status.st_ctime_ns) < self._time:
                return digest.hexdigest()
        return None

    def verify(self) -> None:
        """Raise RuntimeError unless the digests describe every module that has been imported."""
        for name in sys.modules.keys() & self._files_of.keys():
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec and spec is not self._checked.get(name):  # a reload makes a new spec
                for file in self._files_of[name]:
                    self._check(file)
                if _has_stale_bytecode(spec):
                    self._mismatch = f"{spec.cached} was not compiled from the present source"
                self._checked[name] = spec
        for archive in self._archives:
            self._check(archive)
        if self._mismatch:
            raise RuntimeError(self._mismatch)

    def _read_unchanged(self, file: str) -> bytes:
        digest = b""
        try:
            with open(file, "rb", buffering=0) as stream:
                digest = blake2b(stream.readall()).digest()
        except OSError as error:
            self._mismatch = str(error)
        self._check(file)
        return digest

    def _check(self, file: str) -> None:
        if _status(file) != self._statuses[file]:
            self._mismatch = f"{file} has changed since weldnn was imported"


def installed_version(name: str) -> str | None:
    """A package's version, read off the name of its metadata's folder, without importing it."""
    spec = find_spec(name)
    with suppress(OSError):
        for package in (spec and spec.submodule_search_locations) or ():
            names = os.listdir(os.path.dirname(package))  # noqa: PTH120, PTH208
            found = [n for n in names if n.startswith(f"{name}-") and n.endswith(".dist-info")]
            if len(found) == 1:
                return found[0].removeprefix(f"{name}-").removesuffix(".dist-info")
    metadata = import_whole("importlib.metadata")  # which takes longer than the rest of a start
    with suppress(metadata.PackageNotFoundError):  # as in a frozen program
        return str(metadata.version(name))
    return None


def _module_files() -> Iterator[tuple[str, str]]:
    """Each file that Python could import from weldnn's folder, with its module's name."""
    suffixes = tuple(all_suffixes())
    for folder, subfolders, names in os.walk(_ROOT, followlinks=True):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        package = "weldnn" + folder.removeprefix(_ROOT).replace(os.sep, ".")
        for name in names:
            if name.endswith(suffixes):
                module = f"{package}.{name.partition('.')[0]}".removesuffix(".__init__")
                yield f"{folder}{os.sep}{name}", module


def _archives() -> Iterator[str]:
    if archive := getattr(__spec__.loader, "archive", None):  # a zip file
        yield archive
    if getattr(sys, "frozen", False):
        yield sys.executable


def _status(file: str) -> _Status | None:
    """What shows that a file has changed. Its ctime and inode do even if its mtime was kept."""
    with suppress(OSError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return None


def _has_stale_bytecode(spec: ModuleSpec) -> bool:
    """Whether Python may have run outdated bytecode.

    It compares a source's mtime in whole seconds, and never checks some hash-based bytecode.
    """
    if spec.origin and spec.cached and spec.origin != spec.cached:
        with suppress(OSError), open(spec.cached, "rb", buffering=0) as bytecode:
            header, compiled = bytecode.read(16), os.fstat(bytecode.fileno()).st_mtime
            if flags := int.from_bytes(header[4:8], "little"):
                source = Path(spec.origin)
                return flags == _UNCHECKED_HASH and header[8:] != source_hash(source.read_bytes())
            edited = os.stat(spec.origin).st_mtime
            return int(edited) <= compiled < edited
    return False


installation = Installation()
