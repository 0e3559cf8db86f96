"""A file that was verified on ordinary values agrees with torch on the others, or rejects them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unjit
from tests.converter.targets.onnx_files import Function, Rejected, session

MAGNITUDES = torch.tensor([0, 1e-10, 1e-7, 1e-3, 0.1, 0.5, 1, 2, 3, 4, 9, 17, 50, 104, 1e4, 3e9, 1e20, math.inf])
FLOATS = torch.cat([MAGNITUDES, -MAGNITUDES, torch.tensor([math.nan])])
WHOLES = torch.tensor([2, 3, 7, 64, 2**24 + 1, 2**31 + 5, 2**53 + 1, 2**62 + 3])
INTEGERS = torch.cat([WHOLES, -WHOLES])


@pytest.fixture
def agrees(converted):
    """Convert the functions together on plain values of the same shapes, and compare each on the given ones."""

    def run(functions, *inputs, atol=1e-37):
        model = Function(lambda *args: tuple(function(*args) for function in functions.values()))
        plain = [torch.rand(x.shape) + 1 if x.is_floating_point() else torch.randint(1, 5, x.shape) for x in inputs]
        results = session(converted(model, *plain, to=["onnx"], static=True))(*inputs)
        for name, got, expected in zip(functions, results, model(*inputs), strict=True):
            rtol = {torch.float32: 1e-4, torch.float64: 1e-12}.get(expected.dtype, 0)
            torch.testing.assert_close(
                got, expected, rtol=rtol, atol=atol * bool(rtol), equal_nan=True, msg=f"{name}: {{}}".format
            )

    return run


def named(*names):
    return {name: getattr(torch, name, None) or getattr(F, name) for name in names}


def pairs(values):
    return torch.cartesian_prod(values, values).T.contiguous()


def test_functions_of_one_float(agrees):
    functions = named("expm1", "log1p", "erfc", "sigmoid", "logsigmoid", "softplus", "sign", "signbit", "angle")
    functions |= {
        "log of a probability": lambda x: x.sigmoid().log() * (x < 0),
        "erfcx": torch.special.erfcx,
        "logit": lambda x: x.logit(1e-3),
        "power": lambda x: x**0.3,
        "root": lambda x: x**-0.5,
        "clamp_min": lambda x: x.clamp_min(0.5),
        "remainder": lambda x: x % 0.1,
        "floor division": lambda x: x // 0.1,
        "float64": lambda x: x.double() * 0.1,
        "comparison in float64": lambda x: x.double() > 0.1,
        "diagonal": lambda x: x.expand(len(FLOATS), -1).diagonal(),
    }
    agrees(functions, FLOATS)


def test_functions_of_two_floats(agrees):
    functions = named("atan2", "floor_divide", "remainder", "pow", "maximum", "logaddexp", "xlogy", "heaviside")
    agrees(functions | {"phase": lambda x, y: torch.complex(x, y).angle()}, *pairs(FLOATS))


def test_reductions_of_floats(agrees):
    functions = {name: lambda x, name=name: getattr(x, name)(1) for name in ("amax", "amin", "argmax", "argmin", "std")}
    functions |= {"max": lambda x: x.max(1)[1], "logsumexp": lambda x: x.logsumexp(1), "norm": F.normalize}
    agrees(functions, pairs(FLOATS).T.contiguous(), atol=1e-7)


def test_large_integers(agrees):
    functions = named("floor_divide", "remainder", "fmod", "maximum", "mul", "lt")
    functions |= {
        "floor": lambda x, y: x.div(y, rounding_mode="floor"),
        "trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
        "cube": lambda x, y: x**3,
        "power": lambda x, y: x ** (y % 5),
        "sum": lambda x, y: torch.stack([x, y, y]).sum(0),
    }
    agrees(functions, *pairs(INTEGERS))


def test_a_large_and_nearly_flat_image(agrees):
    functions = {
        "mean": lambda x: x.mean(),
        "pool": lambda x: F.adaptive_avg_pool2d(x, 1),
        "var": lambda x: x.var((2, 3)),
        "cumsum": lambda x: x.flatten().cumsum(0),
        "instance_norm": F.instance_norm,
        "group_norm": lambda x: F.group_norm(x, 1),
    }
    agrees(functions, torch.rand(1, 2, 900, 900) + 100, atol=1e-4)


def test_a_query_that_may_attend_to_nothing_gives_zeros(converted):
    def attend(x, keep):
        bias = torch.zeros(4, 4).masked_fill(~keep, -math.inf)
        return [F.scaled_dot_product_attention(x, x, x, mask) for mask in (keep, bias)]

    x, keep = torch.randn(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool)
    file = session(converted(Function(attend), x, keep, to=["onnx"], static=True))
    torch.testing.assert_close(file(x, keep.tril(-2)), attend(x, keep.tril(-2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: F.embedding(ids, x),
        lambda x, ids: x.index_select(0, ids),
        lambda x, ids: x.gather(1, ids[None]),
        lambda x, ids: x.scatter(1, ids[None], 1.0),
        lambda x, ids: x.index_add(0, ids, x[:2]),
        lambda x, ids: F.one_hot(ids, 5) + x[0],
    ],
    ids=["embedding", "index_select", "gather", "scatter", "index_add", "one_hot"],
)
def test_an_id_out_of_range_is_rejected(converted, function):
    x, ids = torch.randn(5, 5), torch.tensor([0, 4])
    file = session(converted(Function(function), x, ids, to=["onnx"], static=True))
    torch.testing.assert_close(file(x, ids)[0], function(x, ids))
    for wrong in -1, 5:
        with pytest.raises(Rejected):
            file(x, torch.tensor([0, wrong]))


def test_a_subscript_may_count_from_the_end(converted):
    x = torch.randn(5, 3)
    file = session(converted(Function(lambda x, ids: x[ids]), x, torch.tensor([0, 4]), to=["onnx"], static=True))
    torch.testing.assert_close(file(x, torch.tensor([-1, -5]))[0], x[[4, 0]])


@pytest.mark.parametrize(
    ("function", "wrong"), [(lambda x: x.prod(), 2**27 + 1), (lambda x: 9 // x, 0)], ids=["product", "division"]
)
def test_integers_without_an_exact_result_are_rejected(converted, function, wrong):
    file = session(converted(Function(function), torch.tensor([2, 3]), to=["onnx"], static=True))
    with pytest.raises(Rejected):
        file(torch.tensor([wrong, wrong]))


def test_an_op_without_an_exact_form_is_refused(converted):
    model = nn.Sequential(nn.ReLU(), Function(lambda x: x.logcumsumexp(1)))
    with pytest.raises(unjit.TargetError, match="aten::logcumsumexp in 1 ") as caught:
        converted(model, torch.rand(1, 4, 4), to=["onnx"], static=True)
    assert caught.value.exit_status == 3


@pytest.mark.parametrize(
    "function",
    [F.logsigmoid, lambda x: x // 0.1, lambda x: x.clamp_min(0), F.silu],
    ids=["log", "floor", "clamp", "silu"],
)
def test_the_file_of_the_pnnx_command_is_as_exact(cli, saved, tmp_path, function):
    path = saved(Function(function), torch.rand(1, 4))
    assert cli("pnnx", path, "inputshape=[1,4]", "ncnnparam=", "ncnnbin=", "ncnnpy=").status == 0
    x = torch.tensor([[-200, 0, 3, math.inf]])
    torch.testing.assert_close(session(tmp_path / "model.pnnx.onnx")(x)[0], function(x), equal_nan=True)


def test_the_file_of_the_pnnx_command_rejects_a_negative_id(cli, saved, tmp_path):
    path = saved(nn.Embedding(10, 4), torch.tensor([[1, 2]]))
    assert cli("pnnx", path, "inputshape=[1,2]i64", "ncnnparam=", "ncnnbin=", "ncnnpy=").status == 0
    file = session(tmp_path / "model.pnnx.onnx")
    assert file(torch.tensor([[0, 9]]))[0].shape == (1, 2, 4)
    with pytest.raises(Rejected):
        file(torch.tensor([[0, -1]]))
