"""The commands and examples in the manual run, and its links and file names lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from samples import residual_cnn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/guides/*.md"))]  # test_guides.py runs the guides


def blocks_of(page, language):
    found = re.findall(r"(?ms)^```([^\n]*)\n(.*?)^```", page.read_text())
    return [text for marked, text in found if marked == language]


def commands_of(page):
    return [shlex.split(line, comments=True) for block in blocks_of(page, "sh") for line in block.splitlines()]


def programs_of(page):
    return [block for block in blocks_of(page, "python") if block.startswith(("import ", "from "))]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30522, 2)

    def forward(self, ids, mask):
        return (self.table(ids) * mask[..., None]).sum(1)


@pytest.fixture
def files(tmp_path):
    """What the manual's reader is taken to have."""
    residual_cnn.traced().save(tmp_path / "model.pt")
    (tmp_path / "calls").mkdir()
    for number in range(4):
        torch.save((torch.rand(1, 3, 32, 32),), tmp_path / f"calls/{number}.pt")
    np.save(tmp_path / "image.npy", np.ones((1, 3, 32, 32), np.float32))
    ids = torch.ones(1, 128, dtype=torch.int64)
    torch.onnx.export(Encoder(), (ids, ids.clone()), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_run(page, files, cli):
    for program, *arguments in commands_of(page):
        if program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
        else:
            run = cli(*arguments)
            assert run.status == 0, run.err


@pytest.mark.parametrize("page", [page for page in PAGES if programs_of(page)], ids=lambda page: page.name)
def test_the_programs_run(page, files, cli):
    assert cli("convert", "model.pt").status == 0
    subprocess.run([sys.executable, "-c", "\n".join(programs_of(page))], check=True)


def test_the_readmes_before_and_after_are_real(files, cli, tmp_path):
    (before,), (after,) = (blocks_of(ROOT / "README.md", language) for language in ("text", "python"))
    assert cli("convert", "model.pt").status == 0
    assert after in (tmp_path / "model/model.py").read_text()
    saved = getattr(torch.jit.load(tmp_path / "model.pt").fine, "0").code
    assert before == saved


def anchors_of(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_paths_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:converter|passes|tests|benchmarks|samples)/[\w/.]+)`", text)]
    assert [str(place) for place in (*links, *paths) if not place.exists()] == []
    sections = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text)
    assert [(link, name) for link, name in sections if name not in anchors_of(page.parent / (link or page.name))] == []
