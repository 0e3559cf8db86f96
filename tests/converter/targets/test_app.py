"""The raw files and the C++ beside a target. The lines for ncnn are compiled and run."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

LIBRARY = Path(__file__).parents[3] / ".venv-ncnn"


@pytest.fixture
def distances(folder, installed):
    """Build run_ncnn.cpp. Gives a function that runs it, and returns how far each output is off."""
    installed("ncnn")
    if not (LIBRARY / ".installed").exists():
        pytest.skip("ncnn's C++ library is not built: run make ncnn-library")

    def run():
        if not (folder / "app").exists():
            words = ["-Wall", "-Werror", "-isystem", LIBRARY / "include/ncnn", f"-L{LIBRARY}/lib", "-lncnn", "-pthread"]
            subprocess.run(["c++", "-std=c++11", "run_ncnn.cpp", "-o", "app", *words], cwd=folder, check=True)
        done = subprocess.run(["./app"], cwd=folder, capture_output=True, text=True, check=True)
        assert not done.stderr
        return list(map(float, re.findall(r"off by at most (\S+)", done.stdout)))

    return run


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye, self.words = nn.Conv2d(3, 5, 3), nn.Embedding(40, 5)

    def forward(self, image, ids):
        seen = self.eye(image).relu()
        scores = self.words(ids) @ seen.flatten(2)
        return seen, scores.argmax(-1), scores[scores > 0.5]


@pytest.mark.parametrize("image", [None, "imagenet"])
def test_the_lines_for_ncnn_give_the_sources_results(exported, folder, distances, image):
    calls = [(torch.randn(1, 3, size, 7), torch.randint(40, (1, 6))) for size in (5, 9)]
    result = exported("ncnn", Captioner(), *calls[0], examples=calls, image=image)
    assert result.status == "verified", result.problems
    assert distances() == pytest.approx([0, 0, 0], abs=1e-4)

    expected = folder / "ncnn_output0.raw"
    (np.fromfile(expected, np.float32) + np.float32([0] * 74 + [2])).tofile(expected)
    assert distances() == pytest.approx([2, 0, 0], abs=1e-4)
    expected.unlink()
    with pytest.raises(subprocess.CalledProcessError):
        distances()


def test_made_up_ids_are_spread_over_their_embedding(exported, folder):
    model, ids = nn.Embedding(900, 4), torch.ones(1, 3, dtype=torch.int64)
    for spec, least, most in (("1x40", 500, 899), ("1x40:i64:0..9", 5, 8)):
        assert exported("onnx", model, ids, examples=[], inputs=[spec])
        assert least <= np.fromfile(folder / "onnx_input0.raw", np.int64).max() <= most


def test_the_raw_files_hold_the_example_as_the_runtime_has_it(exported, folder, target):
    model, ids = nn.Embedding(9, 4).requires_grad_(False), torch.tensor([[3, 8, 1]])
    result = exported(target, model, ids)
    stem, (port,) = target.replace("-", "_"), result.inputs
    assert np.fromfile(folder / f"{stem}_input0.raw", port.runtime_dtype or port.dtype).tolist() == [3, 8, 1]
    assert np.fromfile(folder / f"{stem}_output0.raw", np.float32).tolist() == model(ids).flatten().tolist()
    assert f'"{stem}_input0.raw", 3)' in (folder / f"run_{stem}.cpp").read_text()
