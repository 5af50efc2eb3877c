"""The manual's Python runs: each page's blocks in order, in an empty folder.

A block after the line ``<!-- not run -->`` is left out.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"(?P<skip><!-- not run -->\s*?)?^```python\n(?P<code>.*?)^```", re.M | re.S
)


def script(text):
    """A page's code, on the lines it has in the page, so that tracebacks match."""
    lines = []
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += block["code"].splitlines()
    return "\n".join(lines)


def name(page):
    return str(page.relative_to(ROOT))


def test_blocks_are_found_and_skipped():
    page = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```python\nc\n```\n"
    assert script(page).split("\n") == ["", "a", *[""] * 6, "c"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script(page.read_text("utf-8"))], ids=name
)
def test_examples_run(page, tmp_path):
    command = [sys.executable, "-c", script(page.read_text("utf-8"))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
