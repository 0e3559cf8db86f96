"""Chains as the converted module runs them, against the results that other runtimes publish."""

import pytest
import torch
import torch.nn.functional as F

from samples.pad_chains import traced


@pytest.fixture
def module_of(converted, imported, net):
    return lambda function, x: imported(converted(net(lambda _, x: function(x)), x).folder).load()


def counting(*shape, dtype=torch.float32):
    return torch.arange(1, torch.Size(shape).numel() + 1).reshape(shape).to(dtype)


def test_mnn_reflect(module_of):
    x = counting(2, 3)
    model = module_of(lambda x: F.pad(F.pad(x[None], (2, 2, 0, 0), "reflect"), (0, 0, 1, 1), "reflect")[0], x)
    assert model(x).tolist() == [[6, 5, 4, 5, 6, 5, 4], [3, 2, 1, 2, 3, 2, 1]] * 2


def test_mnn_symmetric(module_of):
    def function(x):
        x = torch.cat([x[:1].flip(0), x, x[-1:].flip(0)], 0)
        return torch.cat([x[:, :2].flip(1), x, x[:, -2:].flip(1)], 1)

    x = counting(2, 3)
    assert module_of(function, x)(x).tolist() == [[2, 1, 1, 2, 3, 3, 2]] * 2 + [[5, 4, 4, 5, 6, 6, 5]] * 2


def test_mnn_negative_amounts(module_of):
    x = counting(4, 6, 2, 3, dtype=torch.int32)
    result = module_of(lambda x: F.pad(F.pad(x, (-1, -1, 1, 1)), (0, 0, 0, 0, -1, -1, -2, 1)), x)(x)
    assert (result.shape, result.dtype) == ((3, 4, 4, 1), torch.int32)
    assert result[:, 0].flatten().tolist() == [0, 80, 83, 0, 0, 116, 119, 0, 0, 0, 0, 0]


def test_nnapi_all_axes(module_of):
    x = counting(1, 1, 2, 3)
    result = module_of(lambda x: F.pad(F.pad(x, (2, 1, 3, 3)), (0, 0, 0, 0, 3, 4, 1, 2)), x)(x)
    assert result.shape == (4, 8, 8, 6)
    assert result[1, 3, 3:5].tolist() == [[0, 0, 1, 2, 3, 0], [0, 0, 4, 5, 6, 0]]
    assert result.sum() == 21


def test_paddle_lite_crop(module_of):
    x = counting(1, 32, 113, 113)
    result = module_of(lambda x: x[:, 0:32].narrow(2, 1, 112).narrow(3, 1, 112), x)(x)
    assert result.shape == (1, 32, 112, 112)
    assert [result[0, 0, 0, 0], result[0, 0, 1, 0], result[0, -1, -1, -1]] == [115, 228, 408608]


def test_paddle_lite_transpose(module_of):
    x = counting(3, 4, 5)
    result = module_of(lambda x: x.permute(2, 0, 1).transpose(0, 1), x)(x)
    assert result.shape == (3, 5, 4)
    assert result[1, :2].tolist() == [[21, 26, 31, 36], [22, 27, 32, 37]]


def test_the_thirteen_pads_become_four_operations(converted):
    inputs = torch.rand(1, 16), torch.rand(12, 2, 16), torch.rand(1, 3, 12, 16), torch.rand(1, 5, 7, 9, 11)
    forward = (converted(traced(), *inputs).folder / "model.py").read_text().partition("def forward")[2]
    assert (forward.count("pad_chain("), forward.count("F.pad(")) == (4, 0)


def mirrors_and_fills(x):
    return F.pad(F.pad(F.pad(x, (3, 4, 3, 4), "reflect"), (2, 1, 2, 0), "replicate"), (1, 0, 2, 0), value=1.3)


def with_a_crop_and_transposes(x):
    x = F.pad(x, (2, 2, 1, 1), "reflect")[..., 3:].permute(0, 2, 3, 1)
    return F.pad(F.pad(x, (0, 0, 3, 3), value=-1.0).permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")


def a_mirror_in_two_frames(x):
    return F.pad(F.pad(F.pad(x, (3, 4, 3, 4), "reflect"), (2, 1), value=-2.0), (1, 0, 2, 0, 0, 1), value=1.3)


def two_fills_around_a_mirror(x):
    return F.pad(F.pad(F.pad(x, (3, 4, 0, 4), "reflect"), (2, 1, 1, 1), value=-2.0), (1, 0), value=1.3)


@pytest.mark.parametrize(
    "function", [mirrors_and_fills, with_a_crop_and_transposes, a_mirror_in_two_frames, two_fills_around_a_mirror]
)
class TestLargeInputs:
    @pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
    @pytest.mark.parametrize("shape", [(2, 8, 120, 130), (9, 900, 5, 5), (4, 8, 360, 360)])
    def test_values_and_strides(self, module_of, function, memory_format, shape):
        x = torch.rand(shape).contiguous(memory_format=memory_format)
        result = module_of(function, torch.rand(1, 3, 8, 9))(x)
        assert torch.equal(result, function(x))
        assert result.stride() == function(x).stride()

    def test_gradients(self, module_of, function):
        x = torch.rand(2, 8, 120, 130, requires_grad=True)
        model = module_of(function, torch.rand(1, 3, 8, 9))
        assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, function)))

    def test_export_and_compile_take_plain_steps(self, module_of, function):
        x = torch.rand(2, 8, 120, 130)
        model = module_of(function, torch.rand(1, 3, 8, 9))
        free = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
        exported = torch.export.export(model, (x,), dynamic_shapes=(free,))
        assert not any("copy_" in str(node.target) or "fill_" in str(node.target) for node in exported.graph.nodes)
        assert torch.equal(exported.module()(x[:, :, 100:]), function(x[:, :, 100:]))
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), function(x))
