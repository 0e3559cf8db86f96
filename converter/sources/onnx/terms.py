"""What the reader knows of one ONNX value, and of one node."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from onnx import TensorProto, TypeProto, helper, numpy_helper
from torch import Tensor

from unjit.converter.errors import InputError
from unjit.converter.sources.flat.paths import Path
from unjit.passes.ir import Arg
from unjit.passes.ir.types import TENSOR, Type, list_of

Dim: TypeAlias = int | str | None  # a size, a symbol for a dynamic one, or neither

SMALL = 64  # elements of a tensor that may be computed now, or held as Python numbers

_SAME_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}
# Integers of less than a byte, which take one each in torch, and their least and greatest values.
NARROW_INTEGERS: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}
DTYPES = {
    **_SAME_TYPES,
    **{element: torch.int8 if low else torch.uint8 for element, (low, _) in NARROW_INTEGERS.items()},
    TensorProto.FLOAT4E2M1: torch.float8_e4m3fn,
}
ELEMENTS = {dtype: element for element, dtype in _SAME_TYPES.items()}


class RefusalError(Exception):
    """A valid node that has no translation. The message completes "Op ...": `with training_mode`."""


def dtype_of(element: int) -> torch.dtype:
    if element not in DTYPES:
        known = element and element in TensorProto.DataType.values()
        raise RefusalError(f"on {TensorProto.DataType.Name(element).lower() if known else 'untyped'} values")
    return DTYPES[element]


def from_array(array: np.ndarray[Any, Any]) -> Tensor:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    dtype = dtype_of(element)
    if element not in _SAME_TYPES:
        return torch.from_numpy(array.astype(np.float32)).to(dtype)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(dtype)


def shortest(number: float) -> float:
    """0.1 rather than 0.10000000149011612: the fewest digits that give the same float32."""
    short = float(str(np.float32(number)))
    return short if abs(short) <= torch.finfo(torch.float32).max else number  # torch would see an overflow


def is_made_up(name: str) -> bool:
    """The dynamo exporter names a value after its op, with a number if need be."""
    is_op = name == "getitem" or any(callable(getattr(owner, name, None)) for owner in (Tensor, torch.nn.functional))
    return bool(re.search(r"_\d+$", name)) or (is_op and name not in ("mean", "std"))


def tensor_type(element: int, shape: Sequence[Dim] | None) -> TypeProto:
    return helper.make_tensor_type_proto(element, shape)


def ir_type(type: TypeProto) -> Type:
    if type.HasField("sequence_type"):
        return list_of(ir_type(type.sequence_type.elem_type))
    if type.HasField("optional_type"):
        return Type("Optional", (ir_type(type.optional_type.elem_type),))
    return TENSOR


def innermost(type: TypeProto) -> TypeProto:
    """The type of the tensors in a sequence or an optional value."""
    kind = type.WhichOneof("value")
    return innermost(getattr(type, kind).elem_type) if kind in ("sequence_type", "optional_type") else type


def shape_of(type: TypeProto) -> tuple[Dim, ...] | None:
    if not type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in type.tensor_type.shape.dim
    )


def reshaped(type: TypeProto, shape: Sequence[Dim] | None) -> TypeProto:
    """The same type, whose tensors have another shape."""
    copy = TypeProto()
    copy.CopyFrom(type)
    innermost(copy).CopyFrom(tensor_type(innermost(type).tensor_type.elem_type, shape))
    return copy


@dataclass(eq=False)
class Term:
    """An ONNX value, held as `value`, `const`, `items` or `parts`.

    The last three become a tensor or a list only where one is needed.
    """

    type: TypeProto
    value: Arg = None
    const: Tensor | None = None
    items: tuple[Arg, ...] | None = None  # its elements in order, as Python ints or bools; some are `Value`s
    parts: tuple[Term, ...] | None = None  # of a sequence
    name: str = ""  # of an initializer
    origin: Node | None = None
    readers: int = 0

    @classmethod
    def of(cls, const: Tensor, element: int | None = None, name: str = "") -> Term:
        is_whole = const.dtype in (torch.int64, torch.int32, torch.bool) and const.numel() <= SMALL
        items = tuple(const.flatten().tolist()) if is_whole else None
        return cls(tensor_type(element or ELEMENTS[const.dtype], const.shape), None, const, items, name=name)

    @classmethod
    def whole(cls, number: int) -> Term:
        return cls.of(torch.tensor(number))

    @classmethod
    def stored(cls, tensor: TensorProto, name: str = "") -> Term:
        dtype_of(tensor.data_type)
        return cls.of(from_array(numpy_helper.to_array(tensor)), tensor.data_type, name)

    @property
    def element(self) -> int:
        return innermost(self.type).tensor_type.elem_type

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.element)

    @property
    def shape(self) -> tuple[Dim, ...] | None:
        return shape_of(self.type)

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The shape, for a rule that cannot do without the rank."""
        if (shape := self.shape) is None:
            raise RefusalError("on a tensor of unknown rank")
        return shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is static."""
        shape = self.shape
        sizes = tuple(size for size in shape or () if isinstance(size, int))
        return sizes if sizes == shape else None

    @property
    def numel(self) -> int | None:
        return None if (sizes := self.sizes) is None else math.prod(sizes)

    @property
    def is_named(self) -> bool:
        """Whether it is an initializer with a name from the author's `state_dict`, and not one made up on export."""
        is_path = re.fullmatch(r"\w+(\.\w+)*\.[A-Za-z_]\w*|(\w+\.)+\d+", self.name)
        is_word = re.fullmatch(r"[A-Za-z]\w*", self.name) and not is_made_up(self.name)
        return bool(is_path or (is_word and self.shape and self.dtype.is_floating_point))

    @property
    def is_weight(self) -> bool:
        return self.is_named and self.dtype.is_floating_point and self.dtype.itemsize > 1


@dataclass(eq=False)
class Node:
    op_type: str
    version: int  # the opset in which the op got the form that it has here
    inputs: list[Term | None]
    input_names: list[str]  # in the op's schema
    attributes: dict[str, Any]  # with the schema's defaults
    wanted: list[bool]  # for each output, whether anything reads it
    scope: Path | None
    types: list[TypeProto] = field(default_factory=list)  # of the outputs, as inferred

    @property
    def x(self) -> Term:
        return self[0]

    @property
    def operands(self) -> list[Term]:
        return [term for term in self.inputs if term]

    @property
    def result(self) -> Term:
        """What is known of the first output before it is made."""
        return Term(self.types[0])

    def __getitem__(self, index: int) -> Term:
        if (term := self.optional(index)) is None:
            raise InputError(f"the model is not valid ONNX: a {self.op_type} lacks its input {index + 1}")
        return term

    def required(self, name: str) -> int:
        if not isinstance(value := self.attributes.get(name), int) or (
            value < 1 and name not in ("axis", "quant_type")
        ):
            raise InputError(f"the model is not valid ONNX: a {self.op_type} lacks a valid {name} attribute")
        return value

    def optional(self, index: int) -> Term | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def given(self, name: str) -> Term | None:
        """An input, which older opsets have as an attribute."""
        if name in self.input_names:
            return self.optional(self.input_names.index(name))
        return Term.of(torch.tensor(self.attributes[name])) if name in self.attributes else None

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute.

        A float is shortened to the fewest digits that give the same float32, unless an input is float64.
        """
        value = self.attributes.get(name, default)
        is_double = any(term.element == TensorProto.DOUBLE for term in self.operands)
        return shortest(value) if isinstance(value, float) and not is_double else value

    def wants(self, index: int) -> bool:
        return index < len(self.wanted) and self.wanted[index]

    def refine(self, shape: Sequence[Dim]) -> None:
        """Say what inference could not know of the first output's shape."""
        inferred = self.result.shape or [None] * len(shape)
        if len(inferred) != len(shape):  # the node is not valid, and raises if it is ever reached
            return
        known = [
            old if size is None or isinstance(old, int) else size for size, old in zip(shape, inferred, strict=True)
        ]
        self.types[0] = reshaped(self.types[0], known)
