"""Follow each guide from top to bottom, in an empty folder, as a reader would.

| block | what the test does |
| `sh` | Runs each line. `# exits with N` gives a status other than 0. |
| `python` | Runs it. |
| `text` | Finds each line, in order, in the output of the last command or program. Numbers may differ. |
| `diff title="FILE"` | Makes that edit. |
| another with a title | Finds its lines in that file. |
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))


def blocks_of(page):
    return re.findall(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```', page.read_text())


def shape_of(line):
    """Times, errors and the widths of columns differ from run to run."""
    return " ".join(re.sub(r"-?\d[\d,.]*(e[-+]\d+)?", "0", line).split())


def run_block(language, text, cli):
    """Returns what its last command printed."""
    if language == "python":
        Path("step.py").write_text(text)
        text = "python -W ignore step.py"
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
            status, printed = done.returncode, done.stdout + done.stderr * bool(done.returncode)
        else:
            assert program == "unjit"
            run = cli(*arguments)
            status, printed = run.status, run.out + run.err
        assert status == int(line.partition("# exits with ")[2] or 0), printed
    return printed


def edit(file, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_works_as_printed(page, cli, tmp_path):
    if "paddle-lite" in page.read_text() and not (ROOT / ".venv-paddle").exists():
        pytest.skip("Paddle-Lite is not installed: make paddle")
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    printed = ""
    for language, title, text in blocks_of(page):
        if language == "diff":
            edit(tmp_path / title, text)
        elif title or language == "text":
            found = (tmp_path / title).read_text() if title else printed
            same = str.strip if title else shape_of
            lines = map(same, found.splitlines())
            for line in text.splitlines():
                assert line.strip() == "..." or same(line) in lines, f"{line}\nis not in\n{found}"
        else:
            printed = run_block(language, text, cli)
