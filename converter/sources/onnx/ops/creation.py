"""Ops that make a tensor of nothing but sizes and numbers."""

from __future__ import annotations

from functools import partial

import torch

from unjit.converter.runtime.onnx_indexing import one_hot, steps_between
from unjit.converter.sources.onnx.builder import Builder, Rule, known_number, require
from unjit.converter.sources.onnx.sizes import whole_numbers
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir import Arg, Value
from unjit.passes.ir.types import INT, list_of


def _constant(_b: Builder, n: Node) -> Term:
    name, value = next(iter(n.attributes.items()))
    require("string" not in name and "sparse" not in name, f"with a {name}")
    if name == "value":
        return Term.stored(value)
    return Term.of(torch.tensor(value, dtype=torch.int64 if "int" in name else torch.float32))


def _constant_of_shape(b: Builder, n: Node) -> Arg:
    sizes, dtype = b.numbers(n.x), n.result.dtype
    fill = known_number(Term.stored(n.get("value"))) if n.get("value") else 0
    if isinstance(sizes, tuple):
        n.refine(b.dims(sizes))
    if repr(fill) in ("0", "0.0", "1", "1.0", "False", "True"):
        return b.op("ones" if fill else "zeros", sizes, dtype=dtype)
    return b.op("full", sizes, fill, dtype=dtype)


def _shape(b: Builder, n: Node) -> Arg:
    bounds = slice(n.get("start", 0), n.get("end"))
    if n.x.shape is None:
        sizes = b.op("slice.t", b.op("size", n.x, type=list_of(INT)), bounds.start, bounds.stop, type=list_of(INT))
        return b.op("tensor", sizes, dtype=torch.int64)
    items = tuple(b.size(n.x, axis) for axis in range(n.x.rank)[bounds])
    return whole_numbers(items, (len(items),))


def _size(b: Builder, n: Node) -> Term:
    count = b.op("numel", n.x, type=INT) if n.x.numel is None else n.x.numel
    return whole_numbers((count,), ())


def _range(b: Builder, n: Node) -> Arg:
    dtype = n.x.dtype
    start, end, step = map(known_number, n.operands)
    is_forward = not isinstance(step, Value) and (step or 0) > 0 and start == 0 and end is not None
    if dtype.is_floating_point or not is_forward or not b.is_non_negative(end):
        return b.call(steps_between, *map(b.number, n.operands), dtype)
    given = None if dtype == torch.int64 else dtype
    return b.op("arange", end, dtype=given) if step == 1 else b.op("arange.start_step", 0, end, step, dtype=given)


def _eye_like(b: Builder, n: Node) -> Arg:
    ones = b.op("ones_like", n.x, dtype=n.result.dtype)
    return b.op("triu", b.op("tril", ones, n.get("k")), n.get("k"))


def _random(name: str, b: Builder, n: Node) -> Arg:
    dtype = n.result.dtype
    drawn = b.op(f"{name}_like", n.x, dtype=dtype) if n.inputs else b.op(name, n.get("shape"), dtype=dtype)
    offset = n.get("mean" if name == "randn" else "low")
    scale = n.get("scale") if name == "randn" else n.get("high") - offset
    drawn = drawn if scale == 1 else b.op("mul.Scalar", drawn, scale)
    return b.op("add.Scalar", drawn, offset) if offset else drawn


def _multinomial(b: Builder, n: Node) -> Arg:
    return b.cast(b.op("multinomial", b.op("softmax.int", n.x, -1), n.get("sample_size"), True), n.result.dtype)


RULES: dict[str, Rule] = {
    "Bernoulli": lambda b, n: b.cast(b.op("bernoulli", n.x), n.result.dtype),
    "Multinomial": _multinomial,
    "RandomNormal": partial(_random, "randn"),
    "RandomNormalLike": partial(_random, "randn"),
    "RandomUniform": partial(_random, "rand"),
    "RandomUniformLike": partial(_random, "rand"),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "OneHot": lambda b, n: b.call(one_hot, n.x, b.number(n[1]), n[2], n.get("axis")),
    "Range": _range,
    "Shape": _shape,
    "Size": _size,
}
