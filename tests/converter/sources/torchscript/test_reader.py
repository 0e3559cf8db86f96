"""The reader needs no TorchScript, runs none of a file's code, and survives any damage."""

import enum
import io
import random
import subprocess
import sys
from collections import Counter, OrderedDict
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

import unjit
from samples import masked_transformer, residual_cnn
from tests.converter.sources.archives import damage, in_code, rezip
from unjit.converter.sources.interface import open_source
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.reading.unit import Unit
from unjit.converter.sources.torchscript.running.jit import Script


class Mode(enum.Enum):
    QUIET = "é"
    LOUD = "!"


class Pair(NamedTuple):
    value: Tensor
    count: int


class Busy(nn.Module):
    start: Pair

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.mode, self.start, self.steps, self.table = Mode.LOUD, Pair(torch.rand(4), 2), [1, 2], {"a": 0.5}
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x: Tensor, limit: int = 3) -> Pair:
        self.calls += 1
        for step in self.steps:
            if step > limit:
                break
            x = self.norm(self.fc(x))
        with torch.no_grad():
            x = x * self.table["a"]
        if self.mode == Mode.QUIET or limit < 0:
            raise ValueError("quiet")
        return Pair(x + self.start.value + self.calls, self.start.count)


def quantized():
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Conv1d(2, 2, 1), nn.Linear(4, 3)).eval()
    model.append(torch.ao.quantization.DeQuantStub()).qconfig = torch.ao.quantization.get_default_qconfig()
    torch.ao.quantization.prepare(model, inplace=True)(torch.rand(1, 2, 4))
    return torch.jit.script(torch.ao.quantization.convert(model))


FORMS = {
    "traced": lambda: torch.jit.trace(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(4, 3)).eval(), torch.rand(1, 2, 4)),
    "scripted": lambda: torch.jit.script(Busy().eval()),
    "frozen": lambda: torch.jit.freeze(FORMS["traced"]()),
    "quantized": quantized,
}


@pytest.mark.parametrize("form", [*FORMS, "lite"])
def test_converts_and_checks_in_a_torch_without_torchscript(saved, monkeypatch, cli, imported, tmp_path, form):
    path, x = saved(FORMS.get(form, FORMS["traced"])()), torch.rand(1, 2, 4)
    if form == "lite":
        torch.jit.load(path)._save_for_lite_interpreter(str(path))
    expected = torch.jit.load(path)(x)
    for owner, name in ((torch._C, "import_ir_module"), (torch._C, "CompilationUnit"), (torch.jit, "load")):
        monkeypatch.delattr(owner, name)
    run = cli("convert", path, "-o", "out", "--input", "1x2x4")
    assert run.status == 0
    assert "bit for bit" in run.out
    assert "run as Python" in run.out
    assert torch.equal(imported(tmp_path / "out").load()(x)[0], expected[0])
    (tmp_path / "out" / "check.py").rename(tmp_path / "out" / "model.py.check")
    script = {"__name__": "check", "__file__": str(tmp_path / "out" / "check.py")}
    monkeypatch.setitem(sys.modules, "check", sys.modules[__name__])
    exec((tmp_path / "out" / "model.py.check").read_text(), script)
    assert (script["main"]([]), script["main"]([str(path)])) == (0, 0)
    assert cli("convert", path, "-o", "other", "--input", "1x2x5").err.count("the source rejects") == 1


def test_modules_may_have_the_names_of_keywords_and_of_torch(converted, monkeypatch):
    model = nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in ("lambda", "torch", "1-a", "ops")))
    monkeypatch.delattr(torch._C, "import_ir_module")
    assert converted(model, torch.rand(2)).verdict


def test_the_text_as_python_notices_a_wrong_model(saved, monkeypatch, tmp_path):
    path = saved(FORMS["scripted"]())
    unjit.convert(path, tmp_path / "out", inputs=["2x4"])
    code = tmp_path / "out" / "model.py"
    code.write_text(code.read_text().replace("0.5", "0.25"))
    monkeypatch.delattr(torch._C, "import_ir_module")
    assert not unjit.check(tmp_path / "out", path)


@pytest.mark.parametrize("make", [Busy, lambda: nn.Transformer(4, 2, 1, 1), lambda: nn.LSTM(2, 2), quantized])
def test_chooses_the_overloads_that_torchscript_does(saved, make):
    def nodes(block):
        return [each for node in block.nodes() for each in (node, *(x for b in node.blocks() for x in nodes(b)))]

    path = saved(torch.jit.script(make()))
    unit, script = Unit(Archive(path)), Script(path)
    for function in script.unit.get_functions():
        owner, _, name = function.qualified_name.rpartition(".")
        ours = (unit.find(function.qualified_name) or unit.declaration(owner).methods[name]).graph
        theirs = Counter(node.schema().partition("(")[0] for node in nodes(function.graph) if "aten" in node.kind())
        assert Counter(node.overload for node in ours.walk() if "aten" in node.kind) == theirs


def test_reads_more_branches_in_a_row_than_python_may_nest(saved, tmp_path, imported):
    branches = "".join(f"    {'el' * bool(n)}if n == {n}:\n        x = x + {n}\n" for n in range(120))
    path = saved(torch.jit.CompilationUnit(f"def f(x: Tensor, n: int):\n{branches}    return x\n").f)
    unjit.convert(path, tmp_path / "out", inputs=["1", "119"])
    assert imported(tmp_path / "out").load()(torch.zeros(1), 110) == 110


class Computed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.table = nn.Parameter(torch.rand(3, 4)), torch.arange(4.0).sqrt()

    def forward(self, x):
        return x @ (self.weight * self.table).T

    @torch.jit.export
    def __getstate__(self):
        return self.weight, 4, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, int, bool]):
        count = 0
        while count != state[1]:
            count += 1
        self.weight, self.training, self.table = state[0], state[2], torch.arange(float(count)).sqrt()


def test_attributes_that_setstate_computes_are_converted(converted):
    assert converted(torch.jit.script(Computed()), torch.rand(2, 4)).verdict


def test_inspect_shows_a_file_whose_setstate_never_ends(saved, tmp_path):
    path = saved(torch.jit.script(Computed()))
    rezip(path, in_code(b"torch.add(count, 1)", b"torch.add(count, 0)"))
    found = unjit.inspect(path)
    assert (found.modules[0].parameters, found.ops["aten::matmul"], found.obstacles) == (12, 1, [])
    with pytest.raises(unjit.InputError, match="has not ended"):
        unjit.convert(path, tmp_path / "out", inputs=["2x4"])


def test_inspect_shows_a_quantized_file_in_full(saved):
    found = unjit.inspect(saved(quantized()))
    assert {module.path: module.parameters for module in found.modules}.items() >= {"1": 6, "2": 15}.items()


@pytest.mark.parametrize("place", [b"return torch.matmul(", b"self.training = "])
def test_an_op_that_writes_a_file_is_refused_before_anything_runs(saved, cli, tmp_path, place):
    path = saved(torch.jit.script(Computed()))
    unjit.convert(path, tmp_path / "sound", inputs=["2x4"])
    rezip(path, in_code(place, b'torch.save(torch.zeros([1]), "written")\n    ' + place))
    for command in (("convert", path, "-o", "out"), ("check", "sound", path)):
        run = cli(*command)
        assert run.status == 3
        assert "aten::save, which reads or writes a file, in Computed" in run.err
    assert "aten::save" in cli("inspect", path, "--input", "2x4").out
    assert unjit.inspect(path).modules[0].parameters == 12
    check = subprocess.run([sys.executable, "sound/check.py", path], capture_output=True, text=True, check=False)
    assert check.returncode == 2
    assert not (tmp_path / "written").exists()


def test_a_default_argument_is_not_computed(saved):
    path = saved(FORMS["scripted"]())
    rezip(path, in_code(b"limit: int=3", b"limit: int=torch.len([print(1)])"))
    with pytest.raises(unjit.InputError, match=r"line \d+: torch.len.* is not a constant"):
        unjit.inspect(path)


def test_a_function_that_calls_itself_is_refused(saved):
    path = saved(torch.jit.script(nn.Sequential(nn.ReLU())))
    rezip(path, in_code(b"result = torch.relu(input)", b"result = __torch__.torch.nn.functional.relu(input, False)"))
    with pytest.raises(unjit.InputError, match="itself"):
        open_source(path).program()


def test_a_pickle_that_repeats_itself_without_end_is_refused(saved):
    path = saved(FORMS["traced"]())
    doubling = b"\x80\x02]q\x00" + b"h\x00\x86q\x00" * 60 + b"."
    rezip(path, lambda name, data: doubling if name.endswith("/data.pkl") else data)
    with pytest.raises(unjit.InputError, match="over and over"):
        unjit.inspect(path)


@pytest.mark.parametrize("record", [".py", "data.pkl", "constants.pkl", "debug_pkl", "/0"])
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_record_gives_a_clear_error_or_a_model(saved, form, record):
    path, draw = saved(FORMS[form]()), random.Random(0)
    sound = path.read_bytes()
    for _ in range(60 if record in (".py", "data.pkl") else 10):
        path.write_bytes(sound)
        rezip(path, lambda name, data: damage(data, draw) if name.endswith(record) and draw.random() < 0.7 else data)
        for read in (unjit.inspect, lambda path: open_source(path).program()):
            try:
                read(path)
            except unjit.UnjitError as error:
                assert error.exit_status in (2, 3)


@pytest.mark.parametrize("sample", [residual_cnn, masked_transformer])
def test_a_trace_is_described_without_importing_torch(saved, sample):
    path = saved(sample.traced())
    code = "import sys, unjit; unjit.inspect(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "False\n"
    quick = unjit.inspect(path)
    full = unjit.inspect(path, inputs=quick.recorded_inputs["forward"])
    assert [vars(each) | {"output": None, "flops": None} for each in full.modules] == list(map(vars, quick.modules))
    assert quick.ops.items() <= full.ops.items()


def test_a_script_module_converts_from_memory(tmp_path):
    result = unjit.convert(torch.jit.load(io.BytesIO(FORMS["scripted"]().save_to_buffer())), tmp_path / "out")
    assert (bool(result.verdict), str(result.source)) == (True, "Busy")
