"""Graphs that no test case of ONNX and no exporter of today covers."""

import itertools

import numpy as np
import onnx
import pytest
import torch

import unjit
from unjit.converter.sources.onnx.running import OnnxModel

X = torch.arange(24.0).view(2, 3, 4)
IO = "(float[a, b, c] x) => (float[?, ?, ?] y)"


def ints(name, *values):
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


@pytest.fixture
def result_of(imported):
    """For the first opsets, which no runtime knows."""

    def run(path, *args):
        return imported(unjit.convert(path, path.with_suffix(""), verify=False).folder).load()(*args)

    return run


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
@pytest.mark.parametrize("opset", [1, 2, 11, 13, 18, 19])
def test_every_form_of_pad(opset, mode, written, result_of):
    if opset < 11:
        name = "paddings" if opset == 1 else "pads"
        graph = f'{IO} {{ y = Pad <mode = "{mode}", {name} = [1, 0, 2, 0, 1, 3], value = 1.5> (x) }}'
    else:
        stored = (
            f"{ints('p', 2, 1, 0, 3, 0, 1)}, {ints('axes', -1, 0, 1)}" if opset >= 18 else ints("p", 1, 0, 2, 0, 1, 3)
        )
        graph = (
            f'{IO} <{stored}, float v = {{1.5}}> {{ y = Pad <mode = "{mode}"> (x, p, v{", axes" * (opset >= 18)}) }}'
        )
    expected = np.pad(X, [(1, 0), (0, 1), (2, 3)], mode, **{"constant_values": 1.5} if mode == "constant" else {})
    assert np.array_equal(result_of(written(graph, opset), X), expected)


@pytest.mark.parametrize("opset", [1, 9, 10, 13])
def test_every_form_of_slice_and_transpose(opset, written, result_of):
    cut = "Slice <starts = [1, -3], ends = [1000, -1], axes = [2, 1]> (x)" if opset < 10 else "Slice(x, s, e, axes)"
    stored = ", ".join([ints("s", 1, -3), ints("e", 1000, -1), ints("axes", 2, 1)])
    graph = f"{IO} <{stored}> {{ t = {cut}  u = Transpose(t)  y = Transpose <perm = [1, 2, 0]> (u) }}"
    assert torch.equal(result_of(written(graph, opset), X), X[:, -3:-1, 1:].permute(1, 0, 2))


def test_slices_with_any_bounds_and_steps(written, code_of):
    rows = list(itertools.product([-(2**63), -9, -1, 0, 2, 9], [-(2**63), -9, -2, 0, 3, 9], [-2, -1, 2]))
    stored = [ints(f"{name}{i}", value) for i, row in enumerate(rows) for name, value in zip("set", row, strict=True)]
    nodes = " ".join(f"y{i} = Slice(x, s{i}, e{i}, axis, t{i})" for i in range(len(rows)))
    outputs = ", ".join(f"float[?, ?, ?] y{i}" for i in range(len(rows)))
    path = written(f"(float[a, b, c] x) => ({outputs}) <{ints('axis', -1)}, {', '.join(stored)}> {{ {nodes} }}")
    assert "x.flip(-1)" in code_of(path, (X,))


def test_arithmetic_on_sizes_rounds_toward_zero_and_stays_in_python(written, code_of):
    path = written(
        f"""(float[n] x) => (float[?] y) <{ints("nine", 9)}, {ints("two", 2)}, {ints("end", 99)}>
        {{ n = Shape(x)  less = Sub(n, nine)  half = Div(less, two)  y = Slice(x, half, end) }}"""
    )
    assert "torch.tensor" not in code_of(path, (torch.randn(4),), (torch.randn(14),))


def test_sizes_with_one_declared_name_may_still_differ(written, code_of):
    path = written(
        """(float[n] x, float[n] z) => (float[?] y)
        { a = Shape(x)  b = Shape(z)  c = Add(a, b)  y = ConstantOfShape(c) }"""
    )
    code_of(path, (torch.randn(2), torch.randn(5)))


def test_a_loop_with_a_growing_value_steps_and_no_trips(written, code_of):
    path = written(
        """(int64 trips, float[1] x) => (float[?] grown, int64[?, 1] sizes)
        { grown, sizes = Loop(trips, , x)
          <body = body (int64 i, bool go, float[?] v) => (bool again, float[?] w, int64[1] size) {
            size = Shape(v)  w = Concat <axis = 0> (v, x)  again = Identity(go) }> }"""
    )
    assert "for " in code_of(path, *((torch.tensor(trips), torch.randn(1)) for trips in (3, 0)))


def test_branches_that_differ_in_rank(written, code_of):
    path = written(
        f"""(float[n, 3] x) => (float[] y) <{ints("zero", 0)}, {ints("one", 1)}>
        {{ n = Shape <end = 1> (x)  single = Equal(n, one)
           z = If(single) <then_branch = a () => (float[3] r) {{ r = Squeeze(x, zero) }},
                           else_branch = b () => (float[n, 3] s) {{ s = Identity(x) }}>
           y = Softmax(z) }}"""
    )
    assert " == 1" in code_of(path, (torch.randn(1, 3),), (torch.randn(2, 3),))


def test_a_function_of_the_model_takes_attributes(written, code_of):
    path = written(
        """(float[n] x) => (float[n] y) { t = local.Leaky <slope = 0.5> (x)  y = local.Leaky <slope = 0.25> (t) }
        <domain: "local", opset_import: ["" : 18]>
        Leaky <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }""",
        more=', "local" : 1',
    )
    assert "negative_slope=0.25" in code_of(path)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Sigmoid(z)  y = Mul(x, t)",  # no SiLU
        "s = Div(x, two)  e = Erf(s)  p = Add(e, one)  m = Mul(x, p)  y = Mul(m, half)",  # no GELU
        """m = ReduceMean <axes = [0]> (x)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean <axes = [0]> (s)
           e = Add(v, half)  r = Sqrt(e)  y = Div(d, r)""",  # no LayerNorm
    ],
)
def test_what_only_resembles_a_pattern_stays(nodes, written, code_of):
    stored = "<float two = {2}, float one = {1}, float half = {0.5}>"
    assert " F." not in code_of(
        written(f"(float[3, 3] x, float[3, 3] z) => (float[3, 3] y) {stored} {{ {nodes} }}", 13)
    )


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_follows_the_size(padding, written, code_of):
    window = f'auto_pad = "{padding}", kernel_shape = [4], strides = [3]'
    path = written(
        f"""(float[1, 1, n] x) => (float[1, 1, ?] a, float[1, 1, ?] b, float[1, 1, ?] c, float[1, 1, ?] d)
        <float[1, 1, 4] w = {{1, -2, 3, 5}}>
        {{ a = Conv <{window}> (x, w)  b = MaxPool <{window}> (x)  c = AveragePool <{window}> (x)
           d = ConvTranspose <{window}> (x, w) }}"""
    )
    code_of(path, *((torch.randn(1, 1, size),) for size in (6, 7, 8)))


def test_a_comparison_that_has_no_inference_gives_booleans(written, code_of):
    graph = "(float[n] x, float[n] z) => (float[n] y) { c = GreaterOrEqual(x, z)  y = Cast <to = 1> (c) }"
    assert ".float()" in code_of(written(graph, 12))


def test_dynamic_quantization_keeps_its_weights_in_bytes(written, code_of):
    path = written(
        """(float[n, 2] x) => (int32[n, 2] y, float scale) <int8[2, 2] w = {1, -2, 3, 40}, int8[2] z = {1, -1}>
        { q, scale, zero = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, zero, z) }"""
    )
    assert "[[1, -2], [3, 40]], dtype=torch.int8" in code_of(path)


def test_the_largest_float32_is_a_valid_literal(written, code_of):
    path = written(
        """(bool[n] x) => (float[n] y) <float a = {0}, float b = {-3.4028234663852886e38}> { y = Where(x, a, b) }"""
    )
    assert "torch.where(x, 0.0, -3.4028234663852886e38)" in code_of(path)


def test_a_constant_result_is_the_callers_own(written, code_of, imported):
    path = written("(float[1] x) => (float[2] y) { y = Constant <value = float[2] {1, 2}> () }")
    code_of(path)
    model = imported(path.with_suffix("")).load()
    model(torch.zeros(1)).zero_()
    assert model(torch.zeros(1)).tolist() == [1, 2]


@pytest.fixture
def beside_its_runtime(imported):
    """Convert a file, and compare the module with onnxruntime on each call. Returns the code."""

    def compare(path, *calls):
        folder = unjit.convert(path, path.with_suffix(""), examples=calls[:1]).folder
        model, runtime = imported(folder).load(), OnnxModel(path)
        for call in calls:
            torch.testing.assert_close(model(*call), runtime(*call), rtol=0, atol=0)
        return (folder / "model.py").read_text()

    return compare


def nearest(given, declared="h, w", coordinates="asymmetric", rounding="floor"):
    modes = f'mode = "nearest", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    inputs = '"", "", to' if given.startswith("int64") else '"", to'
    return f"(float[1, 2, {declared}] x) => (float[1, 2, ?, ?] y) <{given}> {{ y = Resize <{modes}> (x, {inputs}) }}"


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "half_pixel_symmetric", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
@pytest.mark.parametrize(
    "given",
    [ints("to", 1, 2, 16, 46), "float[4] to = {1, 1, 3, 41}", "float[4] to = {1, 1, 1.1, 1.1}"],
    ids=["sizes", "whole factors", "other factors"],
)
def test_nearest_picks_the_runtimes_pixels_at_every_size(given, rounding, coordinates, written, beside_its_runtime):
    calls = [(torch.rand(1, 2, height, width),) for height, width in [(8, 23), *((n, n + 1) for n in range(1, 40))]]
    beside_its_runtime(written(nearest(given, coordinates=coordinates, rounding=rounding), 19), *calls)


@pytest.mark.parametrize(("size", "is_plain"), [(8, True), (5, True), (14, False)])
def test_nearest_is_interpolate_where_that_picks_the_same(size, is_plain, written, beside_its_runtime):
    path = written(nearest(ints("to", 1, 2, 16, 16), f"{size}, {size}"))
    assert ("resize_nearest" not in beside_its_runtime(path, (torch.rand(1, 2, size, size),))) == is_plain


def test_a_size_that_is_0_at_run_time_keeps_the_inputs(written, beside_its_runtime):
    path = written(
        f"""(float[a, b] x, float[c] like) => (float[?, ?] y) <{ints("rest", -1)}>
        {{ size = Shape(like)  shape = Concat <axis = 0> (size, rest)  y = Reshape(x, shape) }}"""
    )
    beside_its_runtime(path, *((torch.rand(2, 6), torch.rand(size)) for size in (3, 0, 4)))


def test_and_so_it_does_in_an_empty_tensor(written, beside_its_runtime):
    path = written(
        f"""(float[a, b, c] x) => (float[?, ?, ?] y) <{ints("order", 0, 2, 1)}>
        {{ sizes = Shape(x)  shape = Gather(sizes, order)  y = Reshape(x, shape) }}"""
    )
    beside_its_runtime(path, (X,), (torch.rand(0, 0, 4),), (torch.rand(0, 3, 0),))


def test_a_size_in_its_own_place_needs_no_care(written, beside_its_runtime):
    path = written(
        f"""(float[a, b, 4] x) => (float[?, ?, 2, 2] y) <{ints("rest", 2, 2)}>
        {{ sizes = Shape <end = 2> (x)  shape = Concat <axis = 0> (sizes, rest)  y = Reshape(x, shape) }}"""
    )
    assert "x.reshape(" in beside_its_runtime(path, (X,), (torch.rand(0, 3, 4),)).partition("def forward")[2]


def test_axes_that_share_a_name_may_differ(written, beside_its_runtime):
    path = written(
        """(float[n, 2] x, float[n, 2] other) => (float[?, 2] y, int64[2] size)
        { y = Add(x, other)  one = Shape(x)  two = Shape(other)  size = Sub(one, two) }"""
    )
    model = onnx.load(path)
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="")
    onnx.save(model, path)
    beside_its_runtime(path, (torch.rand(3, 2), torch.rand(3, 2)), (torch.rand(1, 2), torch.rand(3, 2)))


def test_a_rank_that_is_not_declared_is_not_the_examples(written, beside_its_runtime):
    stored = ", ".join([ints("start", 1), ints("end", 9), ints("last", -1), ints("first", 0)])
    path = written(
        f"""(float[] x) => (float[] y) <{stored}>
        {{ t = Slice(x, start, end, last)  y = Slice(t, start, end, first) }}"""
    )
    beside_its_runtime(path, (X[0],), (X,), (X[0, 0],))


@pytest.mark.parametrize(
    "layout",
    [
        "",
        ", scan_input_axes = [1], scan_input_directions = [1]",
        ", scan_output_axes = [-1], scan_output_directions = [1]",
    ],
)
def test_scan(written, code_of, layout):
    path = written(
        f"""(float[3] h, float[3, 3] x) => (float[3] last, float[3, 3] y)
        {{ last, y = Scan(h, x) <num_scan_inputs = 1{layout},
            body = step (float[3] a, float[3] b) => (float[3] c, float[3] d)
            {{ s = Add(a, b)  c = Tanh(s)  d = Mul(c, b) }}> }}"""
    )
    assert "    for " in code_of(path)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Flatten <axis = 2> (z)",
        "y = Transpose(z)",
        "y = GlobalAveragePool(z)",
        "y = GlobalMaxPool(z)",
        "y = ReduceMax(z)",
        "y = Gather <axis = -1> (z, one)",
        "y = Unsqueeze(z, ends)",
        "s = Shape(z)  y = Reshape(x, s)",
    ],
)
def test_what_follows_a_branch_on_the_rank(written, code_of, nodes):
    path = written(
        f"""(float[n, k, 4, 2] x) => (float[] y) <int64[1] one = {{1}}, int64[2] ends = {{-1, 0}}>
        {{ shape = Shape(x)  size = Gather(shape, one)  single = Equal(size, one)
           z = If(single) <then_branch = t () => (a) {{ a = Squeeze(x, one) }},
                           else_branch = e () => (b) {{ b = Identity(x) }}>
           {nodes} }}"""
    )
    code_of(path, (torch.randn(2, 1, 4, 2),), (torch.randn(2, 3, 4, 2),))


def test_an_stft_of_a_matrix_has_a_known_rank(written, code_of):
    path = written(
        """(float[1, n] x) => (int64[?] y) <int64 hop = {8}, int64 length = {16}, int64 zero = {0}, int64 one = {1}>
        { bins = STFT(x, hop, , length)  size = Shape <start = 1, end = 2> (bins)  frames = Squeeze(size)
          y = Range(zero, frames, one) }"""
    )
    assert "torch.arange(" in code_of(path)
