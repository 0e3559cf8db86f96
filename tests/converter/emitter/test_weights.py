"""What safetensors refuses or forgets comes back all the same."""

import runpy

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.ao import quantization

X = torch.randn(2, 4)


class Holder(nn.Module):
    def __init__(self, **buffers):
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return x + 1


def bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize(
    "dtype",
    "float64 float16 bfloat16 float8_e4m3fn float8_e5m2fnuz complex64 complex128 int64 int16 int8 uint8 bool".split(),
)
def test_every_dtype(write, dtype):
    tensors = {"many": torch.rand(5, 3) * 9, "one": torch.tensor(2.0), "none": torch.zeros(0, 2)}
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    model = write(Holder(**tensors), X).model
    for name, tensor in tensors.items():
        loaded = model.get_buffer(name)
        assert (loaded.dtype, loaded.shape, bits(loaded)) == (tensor.dtype, tensor.shape, bits(tensor))


def test_strides(write):
    tensors = {
        "turned": torch.randn(3, 5).t(),
        "last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "pointwise": torch.randn(2, 3, 1, 1).to(memory_format=torch.channels_last),
        "gaps": torch.randn(6, 6)[::2, 1:],
        "spread": torch.randn(3, 1).expand(3, 7),
    }
    model = write(Holder(**tensors), X).model
    for name, tensor in tensors.items():
        assert model.get_buffer(name).stride() == tensor.stride()
        assert torch.equal(model.get_buffer(name), tensor)


def test_a_view_still_sees_writes_to_its_base(write):
    whole = torch.arange(12.0)
    model = write(Holder(whole=whole, part=whole[4:8].view(2, 2)), X).model
    model.whole.neg_()
    assert model.part.tolist() == [[-4, -5], [-6, -7]]


def test_sparse_and_quantized_buffers(write):
    dense = torch.eye(3)
    tensors = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "q": torch.quantize_per_tensor(dense, 0.3, 4, torch.quint8),
    }
    model = write(Holder(**tensors), X).model
    assert (model.coo.layout, model.csr.layout) == (torch.sparse_coo, torch.sparse_csr)
    assert torch.equal(model.coo.to_dense(), dense)
    assert torch.equal(model.csr.to_dense(), dense)
    assert torch.equal(model.q, tensors["q"])


def test_tied_weights_are_stored_once_and_stay_tied(write):
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    module[1].weight = module[0].weight
    written = write(module, torch.tensor([1, 8]))
    assert list(load_file(written.folder / "weights.safetensors")) == ["0.weight"]
    for model in (written.model, written.python.Model()):
        assert model[0].weight is model[1].weight


def test_constants_add_no_keys_and_keep_every_bit(write):
    large, small = torch.randn(4, 40), torch.tensor([0.485, 1 / 3, -0.0, float("inf")])
    written = write(lambda x: (x @ large, x * small), X)
    assert not written.model.state_dict()
    assert "torch.tensor([0.485, 0.33333334, -0.0, math.inf])" in written


def test_every_loaded_tensor_is_aligned(write):
    model = write(nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 16), nn.Linear(16, 3)), X).model
    assert {parameter.data_ptr() % 64 for parameter in model.parameters()} == {0}


def files_in_use():
    process = psutil.Process()
    return {entry.path for entry in (*process.memory_maps(), *process.open_files())}


def with_ties_and_strides():
    module = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 16))
    module.add_module("-again", nn.Linear(16, 16))  # it comes last, and first in the alphabet
    module[2].weight = module[1].weight
    module[0].weight.data = torch.randn(4, 16).t()
    return module


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda model, path: save_file(model.state_dict(), path),
        lambda model, path: torch.save(model.state_dict(), path),
        lambda model, path: path.open("wb").close(),
    ],
    ids=["save_file", "torch.save", "emptied"],
)
def test_the_file_may_be_overwritten_once_it_is_loaded(write, overwrite):
    written = write(nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 16)), X)
    path = written.folder / "weights.safetensors"
    assert str(path) not in files_in_use()
    overwrite(written.model, path)
    written.agree(X)


def test_weights_that_were_saved_over_the_file_load_again(write):
    written = write(with_ties_and_strides(), X)
    path = written.folder / "weights.safetensors"
    assert str(path) not in files_in_use()
    with torch.no_grad():
        for parameter in written.model.parameters():
            parameter.add_(1)
    save_model(written.model, str(path))
    again = written.python.load()
    torch.testing.assert_close(again.state_dict(), written.model.state_dict(), rtol=0, atol=0)
    assert again[1].weight is again[2].weight


def test_the_file_for_pnnx_lets_go_of_its_weights_too(cli, saved, tmp_path):
    module = nn.Sequential(nn.Linear(4, 2048))
    assert cli("pnnx", saved(module, X), "pnnxonnx=", "ncnnparam=", "ncnnbin=", "ncnnpy=").status == 0
    model = runpy.run_path(str(tmp_path / "model_pnnx.py"))["Model"]()
    path = tmp_path / "model_pnnx.safetensors"
    assert str(path) not in files_in_use()
    path.write_bytes(b"")
    assert torch.equal(model[0].weight, module[0].weight)


def test_loading_draws_no_random_numbers(write):
    python = write(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.GRU(4, 2)), torch.tensor([1, 8])).python
    before = torch.get_rng_state()
    python.load()
    assert torch.equal(torch.get_rng_state(), before)


def statically_quantized():
    layers = [
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(4, 4, 1, groups=2, bias=False),
        nn.Flatten(),
        nn.Linear(64, 2),
    ]
    net = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    net.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    net = quantization.prepare(quantization.fuse_modules(net, [["1", "2"]]))
    net(torch.randn(4, 3, 8, 8))
    return quantization.convert(net)


@pytest.mark.parametrize("form", ["traced", "scripted", "frozen"])
def test_static_quantization(write, form):
    net = statically_quantized()
    module = {
        "traced": lambda: net,
        "scripted": lambda: torch.jit.script(net),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(net)),
    }
    written = write(module[form](), torch.randn(1, 3, 8, 8), torch.randn(3, 3, 8, 8))
    assert ("nniq.ConvReLU2d(3, 4, 3, stride=2, padding=1)" in written) == (form != "frozen")


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("scripted", [False, True])
def test_dynamic_quantization(write, scripted, dtype):
    net = quantization.quantize_dynamic(Speller().eval(), dtype=dtype)
    written = write(torch.jit.script(net) if scripted else net, torch.randn(5, 2, 4), torch.randn(3, 1, 4))
    assert ("nnqd.Linear(6, 3)" in written) == (dtype == torch.qint8)


def test_a_frozen_module_gets_its_layers_back(write):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 5), nn.LayerNorm(5)
    written = write(torch.jit.freeze(torch.jit.script(nn.Sequential(*layers).eval())), torch.randn(2, 3, 4, 4))
    kinds = {name: type(layer) for name, layer in written.model.named_children()}
    assert kinds == {"conv1": nn.Conv2d, "bn1": nn.BatchNorm2d, "linear1": nn.Linear, "norm1": nn.LayerNorm}
    assert written.model.bn1.weight.data_ptr() != written.model.bn1.running_var.data_ptr()


def test_a_long_container_loads_the_same_weights_another_way(write):
    module = nn.Sequential(*(layer for _ in range(101) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))))
    written = write(module, X)
    assert "model.load_state_dict" not in written
    torch.testing.assert_close(written.model.state_dict(), module.state_dict(), rtol=0, atol=0)
