"""Keras takes one back end for each process, so the quick checks run in a process for each."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_the_quick_checks_pass(backend):
    checks = sorted(map(str, Path(__file__).parent.glob("check_*.py")))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "quick"]
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(
        [*command, *checks], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_importing_weldnn_imports_no_framework():
    program = (
        "import sys, weldnn, weldnn.tf; print({'keras', 'tensorflow', 'jax'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
