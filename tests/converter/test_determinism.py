import os
import subprocess
import sys

import torch
from torchvision import models

CONVERT = """
import sys, unjit
for name in ("traced", "scripted"):
    unjit.convert(f"{name}.pt", f"{name}{sys.argv[1]}", inputs=["1x3x32x32"], optimize="fast", verify=False)
"""


def test_the_same_input_gives_the_same_bytes_in_another_process(tmp_path):
    model = models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=3).eval()
    torch.jit.trace(model, torch.rand(1, 3, 32, 32), check_trace=False).save(tmp_path / "traced.pt")
    torch.jit.script(model).save(tmp_path / "scripted.pt")
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", CONVERT, seed], cwd=tmp_path, env=environment, check=True)
    for name in ("traced", "scripted"):
        for file in ("model.py", "weights.safetensors"):
            assert (tmp_path / f"{name}1" / file).read_bytes() == (tmp_path / f"{name}2" / file).read_bytes()
