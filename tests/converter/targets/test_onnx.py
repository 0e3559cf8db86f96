import os
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unjit
from unjit.converter.targets.onnx import file


class PadToEven(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 32, 2, 2)

    def forward(self, image):
        return self.conv(F.pad(image, (0, image.size(3) % 2, 0, image.size(2) % 2))).flatten(2)


def test_names_and_free_sizes_are_kept(converted):
    model = PadToEven()
    conversion = converted(model, torch.rand(1, 3, 6, 8), to=["onnx"])
    (given,) = onnx.load(conversion.folder / "model.onnx").graph.input
    sizes = [size.dim_param or size.dim_value for size in given.type.tensor_type.shape.dim]
    assert (given.name, sizes) == ("image", ["image_0", 3, "image_2", "image_3"])
    assert b"model.py" not in (conversion.folder / "model.onnx").read_bytes()
    run = runpy.run_path(conversion.folder / "run_onnx.py")["load"]()
    for x in torch.rand(5, 3, 11, 4), torch.rand(1, 3, 2, 3):
        np.testing.assert_allclose(run(x)[0], model(x).detach(), atol=1e-5)


def test_static_fixes_the_sizes_and_large_weights_get_a_file(converted, monkeypatch):
    monkeypatch.setattr(file, "EMBEDDED_BYTES", 1000)
    (result,) = converted(PadToEven(), torch.rand(1, 3, 6, 8), to=["onnx"], static=True).targets
    assert (result.status, result.inputs[0].shape) == ("verified", [1, 3, 6, 8])
    assert result.files[:2] == ["model.onnx", "model.onnx.data"]


class Special(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


def test_a_missing_op_is_named_with_its_module(converted):
    with pytest.raises(unjit.TargetError, match=r"bessel_j0 in 1 \(Special.forward, line \d+ of model.py\)") as caught:
        converted(nn.Sequential(nn.ReLU(), Special()), torch.rand(3), to=["onnx"], static=True)
    assert caught.value.exit_status == 3


class SumOfRows(nn.Module):
    def forward(self, x):
        totals = [x[0]]
        for row in range(1, x.size(0)):
            totals.append(totals[-1] * 0.5 + x[row])
        return torch.stack(totals)


def test_a_size_that_counts_the_items_of_a_list_stays_as_in_the_example(converted):
    (result,) = converted(torch.jit.script(SumOfRows()), torch.rand(4, 3), to=["onnx"]).targets
    assert result.inputs[0].shape[0] == 4
    assert result.notes[0].startswith("these sizes could not be left free: axis 0 of x")


class HalvedUnlessLong(nn.Module):
    def forward(self, x):
        return x if x.size(0) > 100 else x[: -x.size(0) // 2]


def test_a_branch_on_a_size_is_reported_and_sizes_divide_as_in_python(converted):
    (result,) = converted(torch.jit.script(HalvedUnlessLong()), torch.rand(5), to=["onnx"]).targets
    assert (result.checked, result.notes) == (["5", "5", "6", "4"], ["it takes only sizes where: x_0 <= 100"])


class SameConv(nn.Conv2d):
    def forward(self, x):
        height, width = (((size + 1) // 2 * 2 + 1 - size).clamp(min=0) for size in x.shape[2:])
        return super().forward(F.pad(x, (width // 2, width - width // 2, height // 2, height - height // 2)))


def test_a_deep_chain_of_same_padding_keeps_its_sizes_free(converted):
    model = nn.Sequential(*(SameConv(2, 2, 3, 2) for _ in range(5)))
    (result,) = converted(model, torch.rand(1, 2, 64, 40), to=["onnx"]).targets
    assert result.inputs[0].shape == ["input_0", 2, "input_2", "input_3"]


class Data(nn.Module):
    def forward(self, x):
        return torch.atan2((x + 1).data, x.data)


def test_the_data_of_a_tensor_is_no_constant(converted):
    (result,) = converted(torch.jit.script(Data()), torch.rand(4, 3), to=["onnx"]).targets
    assert result.status == "verified"


class Positive(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else -x


def test_a_branch_on_values_is_named_with_its_module(converted):
    with pytest.raises(
        unjit.TargetError, match=r"a branch in 1 \(Positive.forward, line \d+ .* depends on the values"
    ) as caught:
        converted(torch.jit.script(nn.Sequential(nn.ReLU(), Positive())), torch.rand(3), to=["ncnn"])
    assert caught.value.exit_status == 3


WATCH_THE_IMPORT = """
import os, runpy, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "onnxruntime" and print(os.environ[name]))
name = "ORT_DISABLE_TELEMETRY"
runpy.run_path(sys.argv[1])["load"]()
"""


@pytest.mark.parametrize(("own", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "true"}, "true")])
def test_telemetry_is_off_before_onnxruntime_is_imported(converted, own, expected):
    folder = converted(nn.ReLU(), torch.rand(3), to=["onnx"], static=True).folder
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | own
    command = [sys.executable, "-c", WATCH_THE_IMPORT, folder / "run_onnx.py"]
    assert subprocess.check_output(command, env=environment, text=True).split()[0] == expected


def test_telemetry_is_off_before_unjit_runs_an_onnx_source(converted, tmp_path):
    folder = converted(nn.ReLU(), torch.rand(3), to=["onnx"], static=True).folder
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    program = WATCH_THE_IMPORT.replace(
        'runpy.run_path(sys.argv[1])["load"]()', "import unjit; unjit.convert(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, folder / "model.onnx", tmp_path / "again"]
    assert subprocess.check_output(command, env=environment, text=True).split()[0] == "1"
