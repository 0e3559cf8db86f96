import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from unjit.converter.errors import InputError
from unjit.converter.inputs.specs import SHORT_NAMES, TensorSpec, parse_input
from unjit.converter.inputs.values import make_tensor


@pytest.mark.parametrize(
    "text",
    [
        *("1x3x8x8", "1X3X8X8", "1\u00d73\u00d78\u00d78", "1*3*8*8", "1,3,8,8", "1 3 8 8", " 1 x 3 x 8 x 8 "),
        *("[1,3,8,8]", "(1, 3, 8, 8)", "(1, 3, 8, 8,)", "torch.Size([1, 3, 8, 8])", "shape=(1, 3, 8, 8)"),
        *("1x3x8x8:f32", "1x3x8x8:float32", "1x3x8x8:torch.float", "[1,3,8,8]f32"),
    ],
)
def test_reads_a_shape_however_it_is_typed(text):
    assert parse_input(text) == TensorSpec((1, 3, 8, 8))


@pytest.mark.parametrize(
    ("text", "type", "value"),
    [
        ("1x128:i64:0..30522", "Tensor", TensorSpec((1, 128), torch.int64, (0, 30522))),
        ("4:-1.5..2", "Tensor", TensorSpec((4,), torch.float32, (-1.5, 2))),
        ("512", "Tensor", TensorSpec((512,))),
        ("[]:long", "Optional[Tensor]", TensorSpec((), torch.int64)),
        ("3x4;5", "List[Tensor]", [TensorSpec((3, 4)), TensorSpec((5,))]),
        ("none", "Optional[Tensor]", None),
        ("16000", "int", 16000),
        ("2", "float", 2.0),
        ("true", "bool", True),
        ("2,3", "List[int]", [2, 3]),
        ("true", "str", "true"),
    ],
)
def test_the_type_of_the_parameter_settles_the_meaning(text, type, value):
    parsed = parse_input(text, type)
    assert parsed == value
    assert parsed.__class__ is value.__class__


@pytest.mark.parametrize(
    ("text", "type", "message"),
    [
        ("1x3xHxW", "Tensor", "is not a shape"),
        ("1x-3", "Tensor", "is not a shape"),
        ("", "Tensor", "is not a shape"),
        ("[1,3],[2]", "Tensor", "one --input per argument"),
        ("3:f31", "Tensor", "unknown dtype"),
        ("3:u8:0..300", "Tensor", "valid range of u8"),
        ("3:i64:5..5", "Tensor", "valid range"),
        ("call.pt", "Tensor", "--example call.pt"),
        ("absent.npy", "Tensor", "No such file"),
        ("1.5", "int", "not a value of type int"),
        ("1x3", "Dict[str, Tensor]", "--example"),
    ],
)
def test_refuses_with_the_cause(text, type, message):
    with pytest.raises(InputError, match=message):
        parse_input(text, type)


def test_reads_an_array_of_either_byte_order(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3, dtype=">i4"))
    assert parse_input(str(tmp_path / "x.npy")).tolist() == [0, 1, 2]


def test_never_unpickles_an_array(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], dtype=object))
    with pytest.raises(InputError, match="not a NumPy array"):
        parse_input(str(tmp_path / "x.npy"))


@given(st.lists(st.integers(0, 5), max_size=4), st.sampled_from(list(SHORT_NAMES)))
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_printed_spec_reads_back_and_can_be_made(shape, dtype):
    spec = TensorSpec(tuple(shape), dtype)
    tensor = make_tensor(parse_input(str(spec)), torch.Generator())
    assert (list(tensor.shape), tensor.dtype) == (shape, dtype)


PIECES = [*"0123x,:[]() -.e*;\0", "..", "i64", "f16", "bool", "c64", "nan", "inf", "true", ".npy", "9" * 18, "\u0663"]
TYPES = ["Tensor", "Optional[Tensor]", "List[Tensor]", "int", "float", "bool", "List[int]", "Union[Tensor, int]"]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join) | st.text(max_size=8), st.sampled_from(TYPES))
def test_any_text_gives_a_value_or_an_input_error(text, type):
    try:
        parsed = parse_input(text, type)
        if isinstance(parsed, TensorSpec) and not 10**5 < np.prod(parsed.shape, dtype=float) < 10**12:
            assert make_tensor(parsed, torch.Generator()).shape == parsed.shape
    except InputError as error:
        assert error.message
