"""Compares the working tree's plans with a commit's.

The exit status is 1 if they differ, or if the cases miss one of the working tree's kernels.
"""

import gzip
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks.fingerprint.compare import differences
from benchmarks.fingerprint.reach import unreached
from benchmarks.networks import NETWORKS

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "build" / "fingerprint"
_HOOKS = "benchmarks/fingerprint/hooks.py"
_CASES = (
    "fingerprint/cases/*.py",
    "fingerprint/record.py",
    "fingerprint/targets.py",
    "networks/*.py",
)
_RECORDS_KEPT = 16


@click.command(help=__doc__)
@click.argument("commit", default="HEAD")
@click.option("--networks", default="", help=f"Also plan some of {','.join(NETWORKS)}. It is slow.")
def main(commit: str, networks: str) -> None:
    names = [name for name in networks.split(",") if name]
    new = _record(ROOT, names)
    with tempfile.TemporaryDirectory() as tree:
        paths = _git("ls-tree", "--name-only", "--end-of-options", commit, "src", _HOOKS).split()
        archive = _git("archive", "--end-of-options", commit, *paths)
        subprocess.run(["tar", "-xC", tree], input=archive, check=True)
        old = _record(Path(tree), names)
    lines, missed = [*differences(old, new)], unreached(new, ROOT / "src")
    verdict = f"{len(lines)} differ from" if lines else "the machine code and steps are those of"
    print(*lines, f"{len(new['plans'])} plans: {verdict} {commit}.", sep="\n")
    if missed:
        print("Add cases that reach these kernels:", *missed, sep="\n  ")
    sys.exit(bool(lines or missed))


def _record(tree: Path, networks: list[str]) -> dict:
    """Of the source in `tree`, with its own hooks if it has any, on the working tree's cases.

    It is kept under a digest of all those, so the working tree's record serves its commit too.
    """
    hooks = tree / _HOOKS if (tree / _HOOKS).exists() else ROOT / _HOOKS
    source = sorted(tree.glob("src/**/*.py"))
    cases = sorted(file for pattern in _CASES for file in (ROOT / "benchmarks").glob(pattern))
    names = [file.relative_to(tree).as_posix() for file in source]
    key = hashlib.sha256(
        repr([names, networks, *map(version, ["numpy", "onnx", "torch"])]).encode()
    )
    for file in (hooks, *source, *cases):
        key.update(file.read_bytes())
    if not (path := KEPT / f"{key.hexdigest()}.json.gz").exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KEPT) as folder:
            written = Path(folder, path.name)
            command = [sys.executable, "-m", "benchmarks.fingerprint.record", written, hooks]
            environment = os.environ | {"PYTHONPATH": str(tree / "src")}
            subprocess.run([*command, *networks], cwd=ROOT, env=environment, check=True)
            written.replace(path)
    path.touch()
    for stale in sorted(KEPT.glob("*.json.gz"), key=os.path.getmtime)[:-_RECORDS_KEPT]:
        stale.unlink()
    return json.loads(gzip.decompress(path.read_bytes()))


def _git(*arguments: str | bytes) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


main()
