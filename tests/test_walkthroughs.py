"""Follows the tutorial and the page on testing as a reader would, in a shell."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:^<!-- test ?([^\n]*?) ?-->\n)?^```(\w+)\n(.*?)^```", re.M | re.S)


def follow(page, folder):
    """A Python block is saved under the name in its first line. A text block is in the output of
    the commands before it."""
    script = ["set -e"]
    for note, language, text in BLOCK.findall(page):
        if note.startswith("never"):
            continue
        if language == "python":
            (folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
        elif language == "sh":
            script.append(f"{{\n{text}}} >output || {{ cat output; exit 1; }}")
        else:
            script.append(f"grep -m1 -F '{text.strip()}' output || {{ cat output; exit 1; }}")
    environment = {name: it for name, it in os.environ.items() if not name.startswith("GPUCOMM")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    command = ["timeout", "170", "bash", "-c", "\n".join(script)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.emulator
@pytest.mark.parametrize("name", ["tutorial.md", "tasks/testing.md"])
def test_the_page_works_word_for_word(name, tmp_path):
    page = (ROOT / "docs" / name).read_text()
    done = follow(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == page.count("```text") > 0


@pytest.mark.emulator
def test_the_mistake_that_the_page_on_testing_suggests_is_caught(tmp_path):
    page = (ROOT / "docs" / "tasks" / "testing.md").read_text()
    done = follow(page.replace("view.Sendrecv(", "comm.Sendrecv("), tmp_path)
    assert done.returncode != 0 and "AssertionError" in done.stdout, done.stdout + done.stderr
