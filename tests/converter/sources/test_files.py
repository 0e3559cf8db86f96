"""Files as they really come: wrong ones, damaged ones, and unusual ones that must load."""

import io
import os
import pickle
import subprocess
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import unjit
from tests.converter.sources.archives import in_code, rezip
from unjit.converter import limits
from unjit.converter.sources.identify import identify
from unjit.converter.sources.interface import open_source
from unjit.converter.sources.torchscript.archive import Archive


class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return torch.relu(self.fc(x)) + torch.arange(4, device=x.device)


@pytest.fixture
def model(saved):
    return saved(Ramp(), torch.rand(2, 4))


def zip_of(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, "x")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: torch.save(Ramp().state_dict(), path), "checkpoint or state_dict"),
        (lambda path: torch.save(nn.ReLU(), path), "pickled Python module"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "legacy format"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "Python pickle"),
        (lambda path: safetensors.torch.save_file(Ramp().state_dict(), path), "safetensors"),
        (lambda path: zip_of(path, "v1/README", "v1/net.pt"), "other files: v1/net.pt"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_text("\n<!DOCTYPE html><html>"), "web page"),
        (lambda path: path.write_text('{"error": "quota"}'), "JSON"),
        (lambda path: path.write_bytes(bytes(4096)), "zeros"),
        (lambda path: path.write_bytes(b"\xfe\xed\xfa\xce"), "fe ed fa ce"),
    ],
)
def test_says_what_a_wrong_file_is(tmp_path, write, message):
    write(tmp_path / "model.pt")
    with pytest.raises(unjit.InputError, match=message):
        identify(tmp_path / "model.pt")


def test_refuses_a_cut_off_download(model):
    model.write_bytes(model.read_bytes()[:-100])
    with pytest.raises(unjit.InputError, match="truncated"):
        open_source(model)


def test_refuses_a_flipped_bit_that_torch_would_run(model):
    data = bytearray(model.read_bytes())
    data[data.index(torch.jit.load(model).fc.weight.detach().numpy().tobytes())] ^= 1
    model.write_bytes(data)
    torch.jit.load(model)
    with pytest.raises(unjit.InputError, match="damaged: Bad CRC"):
        open_source(model)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=6), st.floats(0, 4))
def test_a_damaged_archive_opens_or_is_refused(model, changes, kept):
    data = bytearray(model.read_bytes())
    for place, byte in changes:
        data[int(place**0.3 * (len(data) - 1))] = byte  # mostly in the directory, at the end
    damaged = model.with_name("damaged.pt")
    damaged.write_bytes(data[: int(kept * len(data))])
    try:
        source = open_source(damaged)
    except unjit.UnjitError as error:
        assert error.exit_status in (2, 3)
    else:
        assert torch.equal(source.load("plain").model.fc.weight, torch.jit.load(model).fc.weight)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([b"", b"PK\3\4", b"PK\5\6", b"\x80\x02", b"\x08"]), st.binary(max_size=80))
def test_any_bytes_are_refused(tmp_path, start, rest):
    (tmp_path / "model.pt").write_bytes(start + rest)
    with pytest.raises(unjit.InputError):
        identify(tmp_path / "model.pt")


def test_a_file_from_a_gpu_converts_without_one(model, tmp_path):
    rezip(model, in_code(b'device("cpu")', b'device("cuda:0")'))
    rezip(model, lambda name, data: data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert "cuda:0" in "".join(Archive(model).code.values())
    assert unjit.convert(model, tmp_path / "out").verdict
    assert "cuda" not in (tmp_path / "out" / "model.py").read_text()


def test_a_lite_interpreter_file_converts(model, tmp_path):
    torch.jit.load(model)._save_for_lite_interpreter(str(tmp_path / "model.ptl"))
    assert unjit.convert(tmp_path / "model.ptl", tmp_path / "out", inputs=["2x4"]).verdict


def test_a_name_that_is_not_unicode_converts(model, cli):
    assert cli("convert", model.rename(model.with_name(os.fsdecode(b"caf\xe9.pt")))).status == 0


def test_torchvisions_ops_are_found_unasked(saved, tmp_path):
    import torchvision

    model = saved(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.5), torch.rand(6, 4), torch.rand(6))
    code = "import sys, unjit; unjit.convert(*sys.argv[1:3], inputs=sys.argv[3:])"
    subprocess.run([sys.executable, "-c", code, model, tmp_path / "out", "6x4", "6"], check=True)
    assert "import torchvision" in (tmp_path / "out" / "model.py").read_text()


def test_a_missing_custom_op_is_named(model):
    rezip(model, in_code(b"torch.relu(", b"ops.nobody.warp("))
    with pytest.raises(unjit.UnsupportedError, match=r"nobody::warp\s+.*--load"):
        open_source(model)


def test_a_custom_op_comes_from_the_library_that_is_named(model, tmp_path, monkeypatch, cli):
    rezip(model, in_code(b"torch.relu(", b"ops.unjit_test.twice("))
    (tmp_path / "twice_op.py").write_text(
        "import torch\n"
        "torch.library.define('unjit_test::twice', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('unjit_test::twice', 'CPU', lambda x: x * 2)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("convert", model, "-o", "out", "--load", "absent_op").status == 2
    assert cli("convert", model, "-o", "out", "--load", "twice_op").status == 0
    assert "import twice_op" in (tmp_path / "out" / "model.py").read_text()


def test_extra_files_stay_inside_the_folder(model, tmp_path):
    names = ["config.json", "vocab/merges.txt", "../../up.txt", "/root.txt", "vocab", "CONFIG.json", "..", "a\\..\\b"]
    rezip(model, added=[(f"extra/{name}", name) for name in names])
    result = unjit.convert(model, tmp_path / "deep" / "out")
    extra = tmp_path / "deep" / "out" / "extra"
    assert (extra / "vocab" / "merges.txt").read_text() == "vocab/merges.txt"
    assert sorted(path.read_text() for path in extra.rglob("*") if path.is_file()) == sorted(names)
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["out"]
    assert "the extra file '../../up.txt' was written as extra/up.txt" in result.notes


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("OPS", 2, "ops"), ("RECORDS", 5, "records"), ("TEXT_BYTES", 100, "code and pickles")],
)
def test_refuses_a_file_past_a_limit(model, monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(unjit.UnsupportedError, match=f"{message}, and the limit is {value}"):
        open_source(model)


def test_refuses_deep_brackets(model):
    rezip(model, in_code(b"torch.relu(", b"torch.relu(" + b"(" * 100_000))
    with pytest.raises(unjit.UnsupportedError, match="nests brackets"):
        open_source(model)


def test_refuses_deep_containers(model):
    deep = b"\x80\x02" + b"(" * 5000 + b"t" * 5000 + b"."
    rezip(model, lambda name, data: deep if name.endswith("/data.pkl") else data)
    with pytest.raises(unjit.UnsupportedError, match="nests modules or containers beyond the limit"):
        open_source(model)


def test_refuses_an_archive_that_unpacks_beyond_memory(model):
    buffer = io.BytesIO(model.read_bytes())
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("model/data/99", b"x", zipfile.ZIP_DEFLATED)
        archive.getinfo("model/data/99").file_size = 10**15
    model.write_bytes(buffer.getvalue())
    with pytest.raises(unjit.InputError, match="too large"):
        open_source(model)
