"""Every Python example in the manual runs. The examples of one page share their names."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLE = re.compile(r"^( *)```py(?:thon)?\b.*\n((?:.*\n)*?)\1```", re.MULTILINE)


def script_of(page):
    """The page's examples, each on the lines that it has in the page, for the traceback's sake."""
    script = ""
    for example in EXAMPLE.finditer(page):
        script += "\n" * (page.count("\n", 0, example.start(2)) - script.count("\n"))
        script += textwrap.dedent(example[2])
    return script


PAGES = {
    str(path.relative_to(DOCS)): script
    for path in sorted(DOCS.rglob("*.md"))
    if (script := script_of(path.read_text(encoding="utf-8")))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path):
    """In a process and a folder of their own, since they may change settings and write files."""
    script = tmp_path / "examples.py"
    script.write_text(PAGES[page], encoding="utf-8")
    run = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, f"docs/{page}:\n{run.stderr}"


def test_examples_are_found():
    page = "Text\n```python\na = 1\n```\n```sh\nmake\n```\n- Item\n  ```py\n  b = 2\n  ```\n"
    assert script_of(page) == "\n\na = 1\n" + "\n" * 6 + "b = 2\n"
    assert PAGES
