"""The pnnx graph: read back from its files and run, and held against what pnnx writes."""

import subprocess
import zipfile
from importlib.metadata import distribution

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.converter.pnnx.families import FAMILIES, Net, drawn
from unjit.converter.targets.pnnx import files
from unjit.converter.targets.pnnx.running import Runner

pytestmark = pytest.mark.filterwarnings("ignore:.*upsample.* is deprecated")

ONLY_THE_GRAPH = ("pnnxpy=", "pnnxonnx=", "ncnnparam=", "ncnnbin=", "ncnnpy=")


def read(folder):
    return files.read(folder / "model.pnnx.param", folder / "model.pnnx.bin")


@pytest.fixture
def ours(cli, tmp_path):
    def write(path, *keys):
        run = cli("pnnx", path, *ONLY_THE_GRAPH, *keys)
        assert (run.status, run.err) == (0, "")
        return read(tmp_path)

    return write


@pytest.fixture
def theirs(tmp_path):
    def write(path, *keys):
        folder = tmp_path / "theirs"
        folder.mkdir()
        (folder / "model.pt").write_bytes(path.read_bytes())
        program = distribution("pnnx").locate_file("pnnx/pnnx")
        subprocess.run([program, "model.pt", *keys], cwd=folder, capture_output=True, check=True)
        return read(folder)

    return write


def outline(graph):
    """All that the files say but for names, numbering and the order of the nodes."""

    def rounded(value):  # pnnx's numbers are float32
        return float(f"{value:.6g}") if isinstance(value, float) else value

    def forms(tensors):
        return [(tensor.sizes, tensor.dtype) for tensor in tensors]

    rows = [
        (
            node.type,
            {key: rounded(value) for key, value in node.params.items()},
            [] if node.type.startswith("nn.") else list(node.keys),
            {key: (weight.shape, weight.dtype) for key, weight in node.weights.items()},
            forms(node.inputs),
            forms(node.outputs),
        )
        for node in graph
    ]
    return sorted(rows, key=repr)


def convolutional(layers, x):
    x = layers[0](x)
    first, second = (x + layers[1](x) * 2).chunk(2, 1)
    x = layers[2](torch.cat([F.leaky_relu(second, 0.1), F.pad(first[..., 1:], (1, 0), value=1.5)], 1))
    return [layers[3](torch.flatten(x, 1)).softmax(1), x.mean((2, 3)), F.interpolate(x, scale_factor=2.0)]


def convolutional_layers():
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
    side = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
    return stem, side, nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), nn.AdaptiveAvgPool2d(2)), nn.Linear(16, 5)


def sequential(layers, ids, scale):
    x = layers[2](layers[1](layers[0](ids)))[0]
    scores = torch.matmul(x, x.transpose(1, 2)) / scale
    return [F.gelu(scores).permute(2, 0, 1).reshape(5, 10), *scores.topk(2), layers[3](x)[0]]


def sequential_layers():
    return nn.Embedding(10, 8), nn.LayerNorm(8), nn.LSTM(8, 4, bidirectional=True), nn.GRU(8, 3, batch_first=True)


@pytest.mark.parametrize(
    ("function", "layers", "shapes", "keys"),
    [
        (convolutional, convolutional_layers, "[1,3,8,12]", []),
        (convolutional, convolutional_layers, "[1,3,8,12]", ["inputshape2=[1,3,16,12]"]),
        (sequential, sequential_layers, "[2,5]i64,[5]", []),
    ],
)
def test_has_the_nodes_that_pnnx_writes(function, layers, shapes, keys, saved, ours, theirs):
    model = Net(function, *layers())
    path = saved(model, *drawn(shapes))
    graph, peer = (write(path, f"inputshape={shapes}", *keys) for write in (ours, theirs))
    assert outline(graph) == outline(peer)
    for each in (graph, peer):
        assert_close(Runner(each)(*drawn(shapes))[0], model(*drawn(shapes)))


@pytest.mark.parametrize("name", ["activation_functions", "reductions", "products", "resizing_layers", "spectra"])
def test_the_runner_that_judges_our_graphs_reads_pnnxs_rightly(name, saved, theirs):
    model, shapes = FAMILIES[name].build(), FAMILIES[name].shapes
    graph = theirs(saved(model, *drawn(shapes)))
    assert_close(Runner(graph)(*drawn(shapes))[0], model(*drawn(shapes)))


def test_as_a_target_of_convert(cli, saved, tmp_path):
    model = Net(convolutional, *convolutional_layers())
    run = cli("convert", saved(model, torch.rand(1, 3, 8, 12)), "--to", "pnnx")
    assert run.status == 0
    graph, fresh = read(tmp_path / "model"), torch.randn(1, 3, 8, 12)
    assert_close(Runner(graph)(fresh)[0], model(fresh))

    magic, counts, *lines = (tmp_path / "model/model.pnnx.param").read_text().splitlines()
    assert (magic, counts) == ("7767517", f"{len(lines)} {sum(len(node.outputs) for node in graph)}")
    with zipfile.ZipFile(tmp_path / "model/model.pnnx.bin") as archive:
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
        assert archive.read("layers.3.weight") == model.layers[3].weight.detach().numpy().tobytes()


def test_open_sizes_hold_at_a_third_size(saved, ours):
    def function(_, x):
        n, _, h, w = x.shape
        halves = x.reshape(n, -1, h // 2, w), x[:, :, : h // 2], F.interpolate(x, (h * 2, w + 1))
        return [*halves, x.new_ones(h, 2), x / h**0.5, x + torch.arange(20.0)[:w], F.pad(x, (0, -w % 4))]

    graph = ours(saved(Net(function), torch.rand(1, 3, 8, 6)), "inputshape2=[2,3,12,7]")
    third = torch.randn(3, 3, 18, 9)
    assert_close(Runner(graph)(third)[0], tuple(function(None, third)))


def test_a_size_that_depends_on_values_is_not_fixed(saved, ours):
    def function(_, x):
        chosen = x[x > 0.5]
        return [chosen.sum() / chosen.size(0), chosen.view(chosen.size(0), 1)]

    graph, ones = ours(saved(Net(function), torch.rand(4, 5))), torch.ones(4, 5)
    assert_close(Runner(graph)(ones)[0], tuple(function(None, ones)))


def test_traced_attention_is_one_node(saved, ours):
    family = FAMILIES["sequence_layers"]
    graph = ours(saved(family.build(), *drawn(family.shapes)))
    found = [(node.params, len(node.inputs)) for node in graph if node.type == "nn.MultiheadAttention"]
    settings = [(params["num_heads"], params["batch_first"], params["add_zero_attn"], count) for params, count in found]
    assert settings == [(2, False, False, 4), (4, True, True, 1), (8, False, False, 2)]


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.lstm = nn.Conv1d(3, 3, 1), nn.LSTM(4, 2)

    def forward(self, x):
        if bool(x.isnan().any()):
            raise ValueError("NaN")
        steps = []
        for row in range(x.size(0)):
            steps.append(self.convolution(x[row]) if row % 2 else x[row])
        return self.lstm(torch.stack(steps))[0]


def test_loops_and_branches_on_sizes_are_unrolled(saved, ours):
    model, x = Scripted().eval(), torch.randn(4, 3, 4)
    graph = ours(saved(torch.jit.script(model)), "inputshape=[4,3,4]")
    assert [node.type for node in graph if node.type.startswith("nn.")] == ["nn.Conv1d", "nn.Conv1d", "nn.LSTM"]
    assert_close(Runner(graph)(x)[0], model(x))


class Branching(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() < 1e9) else -x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, 4))

    def forward(self, x):
        return self.total.add_(x) * 2


class WritingToADiagonal(nn.Module):
    def forward(self, x):
        y = x * 2
        y.diagonal().zero_()
        return y


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Branching, "a branch in 0 (Branching.forward, line 9 of model.py)"),
        (Counting, "cannot keep state"),
        (WritingToADiagonal, "a write through a view that aten::diagonal made"),
        (Noisy, "aten::rand_like in 0 (Noisy.forward, line 9 of model.py): random numbers"),
    ],
)
def test_refuses_what_a_graph_cannot_hold(module, reason, cli, saved, tmp_path):
    run = cli("convert", saved(torch.jit.script(nn.Sequential(module()))), "--input", "3x4", "--to", "pnnx")
    assert run.status == 3
    assert reason in run.out
    assert (tmp_path / "model/model.py").exists()
    assert not list(tmp_path.rglob("*.pnnx.*"))
