"""Programs that torch.export saved. The module that was exported says what is right."""

import copy
import io
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import unjit
from tests.converter.sources.archives import damage, rezip
from unjit.converter.sources.interface import open_source


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture
def exported(tmp_path):
    def export(model, *args, free=None, decomposed=False, **keywords):
        program = torch.export.export(copy.deepcopy(model).eval(), copy.deepcopy(args), keywords, dynamic_shapes=free)
        torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return export


@pytest.fixture
def back(tmp_path, imported):
    """The generated module, with its text as `code_`."""

    def convert(path, **options):
        assert unjit.convert(path, tmp_path / "out", **options).verdict.tolerance is None
        model = imported(tmp_path / "out").load()
        model.code_ = (tmp_path / "out" / "model.py").read_text()
        return model

    return convert


def assert_same(ours, theirs, *calls):
    for args in calls:
        args = args if isinstance(args, tuple) else (args,)
        own, other = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            torch.testing.assert_close(
                (ours(*own), own), (theirs.eval()(*other), other), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("name", ["resnet18", "swin_t"])
def test_a_network_has_its_keys_and_reads_as_from_a_trace(exported, back, saved, tmp_path, name):
    source, x = torchvision.models.get_model(name).eval(), torch.rand(2, 3, 224 if "swin" in name else 32, 224)
    model = back(exported(source, x, free=[{0: Dim.AUTO}]))
    assert model.state_dict().keys() == source.state_dict().keys()
    assert_same(model, source, torch.rand(3, *x.shape[1:]))
    assert model.code_.count("\n") <= 1.2 * unjit.convert(saved(source, x), tmp_path / "traced", verify=False).lines


@pytest.mark.parametrize("decomposed", [False, True])
def test_standard_layers_come_back(exported, back, decomposed):
    source = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Identity(), nn.Flatten())
    source.extend([nn.Linear(16, 5), nn.LayerNorm(5)])
    model = back(exported(source, torch.rand(2, 3, 6, 6), decomposed=decomposed))
    for name in ("0", "1", "2", "5", "6"):
        assert type(model.get_submodule(name)) is type(source.get_submodule(name))
    assert_same(model, source, torch.rand(2, 3, 6, 6))


CONTROL = {
    "cond": lambda m, x: torch.cond(x.sum() > 0, lambda y: m.fc(y) * 2, lambda y: y.tanh(), (x,)),
    "cond on a size": lambda m, x: torch.cond(x.size(0) > 4, lambda y: m.fc(y) * 2, lambda y: y.tanh(), (x,)),
    "while": lambda m, x: torch.while_loop(lambda y: y.abs().sum() < 99, lambda y: (y * 2 + m.fc(y).tanh() / 9,), (x,)),
    "map": lambda m, x: map_rows(lambda row: m.fc(row).cumsum(0), x),
    "scan": lambda m, x: scan(lambda total, row: (m.fc(total) + row, total * row), torch.ones(4), x),
    "count": lambda m, x: m.fc(x)[x[:, 0] > 0].sum(0) * (x > 0).sum().item(),
}


@pytest.mark.parametrize("name", CONTROL)
def test_branches_and_loops_stay(exported, back, name):
    source = Net(CONTROL[name], fc=nn.Linear(4, 4).requires_grad_(False))
    model = back(exported(source, torch.rand(3, 4), free=[{0: Dim.AUTO}]))
    assert type(model.fc) is nn.Linear
    program = torch.export.export(source, (torch.rand(3, 4),), dynamic_shapes=[{0: Dim.AUTO}]).module()
    for x in (torch.rand(2, 4), -torch.rand(6, 4)):
        torch.testing.assert_close(model(x), program(x), rtol=0, atol=0)


@pytest.mark.parametrize("decomposed", [False, True])
def test_buffers_and_inputs_that_change(exported, back, decomposed):
    def body(m, x):
        m.total += x.sum(0)
        m.last = x.mean(0) + m.last
        return x.mul_(2) + m.total * m.last

    source = Net(body, total=torch.zeros(4), last=torch.ones(4))
    model = back(exported(source, torch.rand(2, 4), decomposed=decomposed))
    assert_same(model, source, *torch.rand(3, 2, 4))
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_tied_shared_and_foreign_weights(exported, back):
    class Borrower(nn.Module):
        def forward(self, x, other):
            return other(x) @ other.weight

    source = Net(lambda m, x: m.b(m.user(m.a(m.a(x)), m.a)), a=nn.Linear(4, 4), b=nn.Linear(4, 4), user=Borrower())
    source.b.weight, source.unused = source.a.weight, nn.Linear(1, 1)
    model = back(exported(source, torch.rand(2, 4)))
    assert model.state_dict().keys() == source.state_dict().keys()
    assert model.a.weight is model.b.weight
    assert_same(model, source, torch.rand(2, 4))


def test_nested_keyword_and_constant_arguments(exported, back):
    class Picky(nn.Module):
        def forward(self, pair, table, twice, *, scale):
            return {"sum": (pair[0] + table["b"]) * (2 if twice else 1), "rest": [pair[1] * scale, 3]}

    x = torch.rand(2)
    model = back(exported(Picky(), (x, x + 1), {"b": x + 2}, True, scale=x + 3))
    torch.testing.assert_close(model((x, x), {"b": x}, True, scale=x), Picky()((x, x), {"b": x}, True, scale=x))
    with pytest.raises(ValueError, match="only for twice=True"):
        model((x, x), {"b": x}, False, x)


@pytest.mark.parametrize(
    ("body", "free", "taken", "rejected"),
    [
        (lambda m, x: x / x.size(0), None, [], [7]),
        (lambda m, x: x / x.size(0), Dim("n", max=20), [1, 20], [21]),
        (lambda m, x: x.view(-1, 4).sum(1), 4 * Dim("n"), [8, 40], [13]),
        (lambda m, x: x * 2 if x.size(0) > 9 else x, Dim.AUTO, [10, 99], [9]),
        (lambda m, x: x * 2 if x.size(0) % 3 == 0 and x.size(0) != 300 else x, Dim.AUTO, [3, 99], [100, 300]),
    ],
)
def test_it_takes_the_sizes_that_were_declared_and_no_others(exported, back, tmp_path, body, free, taken, rejected):
    model = back(exported(Net(body), torch.rand(12), free=[{0: free}]), to=["onnx"])
    assert_same(model, Net(body), *map(torch.rand, taken))
    namespace = {"__name__": "run", "__file__": str(tmp_path / "out" / "run_onnx.py")}
    exec((tmp_path / "out" / "run_onnx.py").read_text(), namespace)
    onnx = namespace["load"]()
    for x in map(torch.rand, taken):
        torch.testing.assert_close(torch.from_numpy(onnx(x.numpy())[0]), model(x))
    for size in rejected:
        with pytest.raises(ValueError, match="exported"):
            model(torch.rand(size))
        with pytest.raises(ValueError, match=r"requires|must have"):
            onnx(torch.rand(size).numpy())


@pytest.fixture
def small(exported):
    source = Net(lambda m, x: F.pad(m.fc(x), (1, x.size(0))).relu(), fc=nn.Linear(4, 4))
    return exported(source, torch.rand(3, 4), free=[{0: Dim("n", max=9)}])


def test_every_command_takes_it(small, cli, tmp_path):
    assert "x: float32[?, 4]" in cli("inspect", small).out
    assert "nothing blocks it" in cli("inspect", small, "--to", "litert").out
    assert unjit.inspect(small, inputs=["5x4"]).modules[1].flops == 2 * 5 * 4 * 4
    assert cli("convert", small, "-o", "out").status == cli("check", "out", small).status == 0
    assert subprocess.run([sys.executable, "out/check.py", small], check=False).returncode == 0
    assert "x.size(0) <= 9" in cli("convert", small, "-o", "large", "--input", "10x4").err
    assert cli("pnnx", small, "inputshape=[3,4]").status == 0
    assert (tmp_path / "model.ncnn.param").exists()


def test_the_layout_of_earlier_versions(small, back):
    with zipfile.ZipFile(small) as archive:
        graph = archive.read("model/models/model.json")
    program = torch.export.load(small)
    with zipfile.ZipFile(small, "w") as archive:
        archive.writestr("serialized_exported_program.json", graph)
        for name, tensors in (("state_dict", program.state_dict), ("constants", {})):
            torch.save(dict(tensors), buffer := io.BytesIO())
            archive.writestr(f"serialized_{name}.pt", buffer.getvalue())
    assert torch.equal(back(small).fc.weight, program.state_dict["fc.weight"])


class Marks:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def in_json(change):
    def rewrite(name, data):
        if name.endswith("models/model.json"):
            change(program := json.loads(data))
            return json.dumps(program)
        return data

    return rewrite


def in_node(**fields):
    return in_json(lambda program: program["graph_module"]["graph"]["nodes"][-1].update(fields))


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda name, data: pickle.dumps(Marks()) if "sample_inputs" in name else data, 0),
        (
            lambda name, data: (
                pickle.dumps(Marks()) if "weight_" in name else data.replace(b'pickle": false', b'pickle": true')
            ),
            3,
        ),
        (in_json(lambda program: program.update(guards_code=["__import__('os').mkdir('ran')"])), 3),
        (in_node(target="os.mkdir", inputs=[{"name": "path", "arg": {"as_string": "ran"}}]), 3),
        (
            in_node(
                target="torch.ops.aten.from_file.default", inputs=[{"name": "filename", "arg": {"as_string": "x"}}]
            ),
            3,
        ),
    ],
)
def test_nothing_in_the_file_runs_as_code(small, cli, tmp_path, change, status):
    rezip(small, change)
    assert cli("convert", small, "-o", "out").status == status
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("record", ["model.json", "config.json", "weight_0"])
def test_a_damaged_record_gives_a_clear_error_or_a_model(small, record):
    sound, draw = small.read_bytes(), random.Random(0)
    for _ in range(100):
        small.write_bytes(sound)
        rezip(small, lambda name, data: damage(data, draw) if name.endswith(record) else data)
        try:
            open_source(small).program()
        except unjit.UnjitError as error:
            assert error.exit_status in (2, 3)


def test_a_refusal_names_the_op_and_the_module(exported, tmp_path):
    def body(m, x):
        with torch.autocast("cpu"):
            return x @ x

    with pytest.raises(unjit.UnsupportedError, match=r"autocast on the cpu in 0 \(Net\)"):
        unjit.convert(exported(nn.Sequential(Net(body)), torch.rand(2, 2)), tmp_path / "out")


_WITH_ENUMS = "to softmax sum.None zeros_like full_like contiguous clone div.floor_rounding where index_put pow split"
_OPS = [info for info in op_db if info.full_name in _WITH_ENUMS.split()] + random.Random(0).sample(op_db[:250], 20)


@pytest.mark.parametrize("info", _OPS, ids=lambda info: info.full_name)
def test_an_op_gives_what_it_gave(exported, back, info):
    """The verifier reads the arguments with the reader's own code, so this is what shows that they are read rightly."""
    dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
    if any(word in info.name for word in ("normal", "rrelu", "rand", "dropout", "empty")):
        pytest.skip("it does not repeat itself")
    samples = [pytree.tree_flatten((s.input, s.args, s.kwargs)) for s in islice(info.sample_inputs("cpu", dtype), 4)]
    tensors = [[leaf for leaf in leaves if isinstance(leaf, torch.Tensor)] for leaves, _ in samples]

    def body(_, given):
        results = []
        for (leaves, spec), own in zip(samples, map(iter, given), strict=True):
            x, args, keywords = spec.unflatten([next(own) if isinstance(x, torch.Tensor) else x for x in leaves])
            results += pytree.tree_leaves(info.op(x, *args, **keywords))
        return results

    try:
        path = exported(Net(body), tensors)
    except Exception:
        pytest.skip("torch cannot export it")
    assert_same(back(path, examples=[(tensors,)]), Net(body), (tensors,))
