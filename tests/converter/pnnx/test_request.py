import os
from pathlib import Path

import pytest

from unjit.converter.errors import InputError
from unjit.converter.pnnx.request import Shape, parse


def test_default_names_lie_beside_the_model_with_underscores_for_hyphens():
    paths = parse(Path("my-models/yolo-v5.1.pt"), []).paths
    endings = ".pnnx.param .pnnx.bin _pnnx.py .pnnx.onnx .ncnn.param .ncnn.bin _ncnn.py _pnnx.safetensors"
    assert list(paths.values()) == [Path(f"my-models/yolo_v5.1{ending}") for ending in endings.split()]


def test_no_file_is_wanted_at_an_empty_path_or_the_null_device():
    paths = parse(Path("m.pt"), ["pnnxonnx=", f"pnnxpy={os.devnull}", f"ncnnpy={os.devnull}"]).paths
    assert list(paths) == ["pnnxparam", "pnnxbin", "ncnnparam", "ncnnbin"]


def test_shapes():
    request = parse(Path("m.pt"), ["inputshape=[1, 3],[16]i64,[]bool"])
    assert request.first.items == [Shape((1, 3), ""), Shape((16,), "i64"), Shape((), "bool")]
    assert request.second is None


def test_an_unknown_key_is_a_warning():
    (warning,) = parse(Path("m.pt"), ["inputshapes=[1]"]).warnings
    assert "did you mean inputshape?" in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["3,224]"], "key=value"),
        (["inputshape=1,3"], "not a list of shapes"),
        (["inputshape2=[1,-3]"], "not a list of shapes"),
        (["inputshape=[1]f8"], "unknown dtype f8"),
        (["inputshape=[1]", "input=x.npy"], "both describe"),
        (["optlevel=3"], "one of 0, 1, 2"),
        (["fp16=yes"], "one of 0, 1"),
        (["device=npu"], "one of cpu, gpu"),
        (["pnnxbin=./m.pt"], "would replace one of the inputs"),
        (["input=x.npy", "ncnnbin=x.npy"], "would replace one of the inputs"),
        (["pnnxbin=out", "ncnnbin=out"], "would replace pnnxbin"),
        (["pnnxpy=."], "not a regular file"),
    ],
)
def test_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        parse(Path("m.pt"), arguments)
