import ast
import collections
import math
import subprocess
import sys

import pytest
import torch
from ruff import find_ruff_bin
from torch import nn, tensor

from unjit.converter.sources.loaded import Loaded
from unjit.converter.values import Call, plain
from unjit.converter.verify.comparison import Comparison, Tolerance
from unjit.converter.verify.judging import judge
from unjit.converter.verify.observing import COPIED_ELEMENTS, Session, Subject, replay
from unjit.converter.verify.reference import Reference
from unjit.converter.verify.script import check_script

Pair = collections.namedtuple("Pair", ["left", "right"])
X = tensor([1.0, -2.0, 3.0])


def differences(got, expected, tolerance=None):
    return Comparison(tolerance).compare(plain(got), plain(expected), "result").differences


def quantized(values, scale=0.1):
    return torch.quantize_per_tensor(values, scale, 0, torch.qint8)


DIFFERENT = [
    (X.double(), X, "float64 tensor instead of a 3 float32"),
    (X[None], X, "1x3 float32 tensor instead of a 3"),
    ([X], (X,), "list of 1 instead of a tuple of 1"),
    ((X, X), Pair(X, X), "instead of a named tuple"),
    (Pair(X, -X), Pair(X, X), "result.right[2] is -3.0 instead of 3.0"),
    ({"b": 1, "a": 2}, {"a": 2, "b": 1}, "has the keys"),
    (1, 1.0, "an int instead of a float"),
    (True, 1, "a bool"),
    (None, X, "is None"),
    ("a", "b", "'a' instead of 'b'"),
    (0.5, 0.6, "0.5 instead of 0.6"),
    (tensor([math.nan]), tensor([1.0]), "nan instead of 1.0"),
    (tensor([1.0]), tensor([math.nan]), "1.0 instead of nan"),
    (tensor([1.0]), tensor([math.inf]), "1.0 instead of inf"),
    (tensor([-math.inf]), tensor([math.inf]), "-inf instead of inf"),
    (tensor([2**60 + 1]), tensor([2**60]), str(2**60 + 1)),
    (tensor([True]), tensor([False]), "True instead of False"),
    (tensor([1 + 1j]), tensor([1 - 1j]), "1.0 instead of -1.0"),
    (tensor([-1e38, 1.0]), tensor([-1e38, 2.0]), "result[1] is 1.0"),
    (X.to_sparse(), (X * 2).to_sparse(), "values()"),
    (X.to_sparse(), X, "sparse_coo"),
    (quantized(X), quantized(X * 2, 0.2), "quantizer"),
    (quantized(X), quantized(X + 1), "elements differ"),
]


@pytest.mark.parametrize("tolerance", [None, Tolerance()])
@pytest.mark.parametrize(("got", "expected", "message"), DIFFERENT)
def test_tells_values_apart(got, expected, message, tolerance):
    assert message in differences(got, expected, tolerance)[0]
    assert not differences(expected, expected, tolerance)


@pytest.mark.parametrize(
    ("got", "expected"), [(tensor([-0.0]), tensor([0.0])), (X.nextafter(X * 2), X), (-0.0, 0.0), (X + 2e-4, X)]
)
def test_only_a_tolerance_forgives_the_last_bits(got, expected):
    assert differences(got, expected)
    assert not differences(got, expected, Tolerance())


def test_the_tolerance_scales_with_the_output():
    assert differences(X * 1e-9 * 1.01, X * 1e-9, Tolerance())
    assert not differences(X * 1.01, X, Tolerance(rtol=0.02))
    assert differences(X + 2e-4, X, Tolerance(rtol=0, atol=1e-4))


@pytest.mark.parametrize("rtol", [None, 1e-2])
@pytest.mark.parametrize(("shape", "axis"), [((1, 5, 64), 1), ((1, 300, 5), 2), ((5, 8, 8), 0), ((4, 5), 1)])
def test_boxes_in_pixels_do_not_hide_wrong_scores(shape, axis, rtol):
    expected = torch.rand(shape) * 640
    expected.select(axis, 4).div_(640)
    got = expected * (1 + (rtol or 1e-4) / 2)
    assert not differences(got, expected, Tolerance(rtol))
    got.select(axis, 4).add_((rtol or 1e-4) * 10)
    assert differences(got, expected, Tolerance(rtol))


def test_the_score_of_a_single_box_is_not_hidden():
    assert differences(tensor([[600.0, 20, 30, 40, 0.51]]), tensor([[600.0, 20, 30, 40, 0.5]]), Tolerance())


@pytest.mark.parametrize("shape", [(1, 1000), (2, 1000), (1, 512, 7, 7), (5,), (1, 1, 16000)])
@pytest.mark.parametrize("size", [1e-3, 1, 30, 1e4])
@pytest.mark.parametrize(("rtol", "noise"), [(None, 1e-6), (1e-2, 3e-4)])
def test_values_that_are_small_by_chance_do_not_fail_for_noise(shape, size, rtol, noise):
    for last in (torch.clone, torch.relu):
        exact = torch.randn(shape) * size
        assert not differences(last(exact + torch.randn(shape) * size * noise), last(exact), Tolerance(rtol))


def test_probabilities_near_zero_do_not_fail_for_noise():
    expected = (torch.randn(1, 1, 8, 8) - 14).sigmoid()
    assert not differences(expected + 2e-7, expected, Tolerance())
    assert differences(expected + 1e-5, expected, Tolerance())
    assert differences(expected * 0, expected, Tolerance(1e-2))


def test_a_masks_fill_does_not_hide_its_zeros():
    mask = torch.full((8, 8), torch.finfo(torch.float32).min).triu(1)
    assert differences(mask - 1, mask, Tolerance())


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(1e-3), Tolerance(0, 1e-3), Tolerance(1e-4, 1e-4)])
@pytest.mark.parametrize("off", [1e-5, 1.5e-4, 9e-4, 2e-3, 0.1])
def test_the_error_is_within_the_bound_exactly_if_the_values_agree(tolerance, off):
    expected = [X.half(), X * 100, X]
    got = [X.half() + 2e-3 * (tolerance == Tolerance()), X * 100, X + off * 3]
    comparison = Comparison(tolerance).compare(got, expected, "result")
    assert (comparison.error > comparison.bound) == bool(comparison.differences)


def test_a_models_own_dict_may_have_the_key_that_marks_objects():
    assert not differences({"__kind__": X}, {"__kind__": X})
    assert "result['__kind__'][2] is -3.0" in differences({"__kind__": -X}, {"__kind__": X})[0]


def test_names_the_worst_element():
    got = torch.zeros(2, 3)
    got[0, 1], got[1, 2] = 1, 5
    assert differences(got, torch.zeros(2, 3)) == ["result[1, 2] is 5.0 instead of 0.0 (2 of 6 elements differ)"]


class Body(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.count = body, 0
        self.register_buffer("total", torch.zeros(3))
        self.weight = nn.Parameter(torch.ones(COPIED_ELEMENTS, 3))

    def forward(self, x):
        return self.body(self, x)


def counting(module, x):
    module.count += 1
    return x + 1


def failing(message):
    def body(module, x):
        raise ValueError(message)

    return body


def verdict(ours, theirs):
    recording = replay(Loaded(Body(theirs)), [(Call("forward", (X,)), None)] * 2)
    return " ".join(judge(Subject(Loaded(Body(ours))), recording, None).differences)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (lambda m, x: x * 2, lambda m, x: x.mul_(2) + 0, "after the call, argument 1[2] is 3.0 instead of 6.0"),
        (lambda m, x: x.mul_(2) + 0, lambda m, x: x * 2, "after the call, argument 1"),
        (lambda m, x: x, lambda m, x: x.clone(), "shares memory"),
        (lambda m, x: x + 1, counting, "self.count is 0 instead of 1"),
        (counting, lambda m, x: x + 1, "changes self.count"),
        (lambda m, x: m.total + x, lambda m, x: m.total.add_(x) + 0, "self.total"),
        (lambda m, x: m.weight + x, lambda m, x: m.weight.add_(x) + 0, "self.weight"),
        (lambda m, x: torch.rand(6)[3:] + 0, lambda m, x: torch.rand(3), "result"),
        (failing("no"), lambda m, x: x + 1, "the model raises ValueError: no, where the source returns"),
        (lambda m, x: x + 1, failing("no"), "the model returns, where the source raises"),
        (failing("never"), failing("no"), "raises ValueError: never"),
    ],
)
def test_sees_all_that_a_caller_can(ours, theirs, message):
    assert message in verdict(ours, theirs)
    assert not verdict(theirs, theirs)


def test_a_rejected_call_leaves_no_mark_on_the_recording():
    def picky(module, x):
        module.count += 1
        return x.view(3) + module.count

    session = Session(lambda: Loaded(Body(picky)))
    assert session.attempt([Call("forward", (torch.zeros(4),)), Call("forward", (torch.zeros(3),))])
    ((_, seen),) = session.finish()
    assert seen.result.tolist() == [1, 1, 1]


def test_every_kind_of_result_survives_the_reference_file(tmp_path):
    result = [expected for _, expected, _ in DIFFERENT] + [torch.device("cpu"), torch.int8, 1j]
    recording = replay(Loaded(Body(lambda m, x: result)), [(Call("forward", (X + 0,)), None)])
    Reference(recording, exact=True, libraries=[]).save(tmp_path / "reference.pt")
    assert not differences(Reference.read(tmp_path / "reference.pt").recording[0][1].result, result)


def test_check_py_is_sound_code_that_needs_only_torch_unless_the_source_is_onnx():
    rules = ["--isolated", "--no-cache", "--select=F,E9,I", "--line-length=120", "-"]
    subprocess.run([find_ruff_bin(), "check", *rules], input=check_script(), text=True, check=True)
    nodes = ast.parse(check_script()).body  # the others are imported where an ONNX file is opened
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}
