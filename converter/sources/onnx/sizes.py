"""Keep arithmetic on shapes in Python ints, for as long as every input of a node is known element by element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import starmap

import torch

from unjit.converter.sources.onnx.builder import Builder
from unjit.converter.sources.onnx.terms import ELEMENTS, SMALL, Node, Term, reshaped, tensor_type
from unjit.passes.ir import Arg, Value
from unjit.passes.ir.types import BOOL, FLOAT, INT

Fold = Callable[[Node], list[Term] | None]

# Ops that only move the elements of their first input, or of all.
_MOVES = ("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose",
          "Unsqueeze")  # fmt: skip


def whole_numbers(items: tuple[Arg, ...], shape: tuple[int, ...], dtype: torch.dtype = torch.int64) -> Term:
    if any(isinstance(item, Value) for item in items):
        return Term(tensor_type(ELEMENTS[dtype], shape), items=items)
    return Term.of(torch.tensor(items, dtype=dtype).reshape(shape))


def compute_with_numbers(b: Builder, n: Node, fold: Fold) -> list[Term] | None:
    """The node's outputs, or None if it has to run on tensors. `fold` computes a node whose inputs are constants."""
    if not n.operands or any(term.items is None for term in n.operands):
        return None
    if n.op_type in _MOVES:
        return _moved(n, fold)
    if n.op_type == "Cast" and n.version > 1 and n.x.dtype != torch.bool:
        # Sizes fit each of these. As floats they are used as they are, or else made a tensor.
        fits = n.result.dtype in (torch.int64, torch.int32, torch.float32, torch.float64)
        return [Term(n.types[0], items=n.x.items)] if fits else None
    sizes = n.result.sizes
    if any(term.dtype.is_floating_point for term in n.operands) or sizes is None or (n.result.numel or 0) > SMALL:
        return None
    if n.op_type == "ReduceProd" and n.x.rank == 1 and n.x.items and n.result.numel == 1:
        return [whole_numbers((b.product(n.x.items),), sizes, n.x.dtype)]
    if n.op_type not in _ELEMENTWISE:
        return None
    rows = zip(*(_broadcast(term, sizes) for term in n.operands), strict=True)
    items = tuple(starmap(partial(_ELEMENTWISE[n.op_type], b, n), rows))
    return None if any(item is None for item in items) else [whole_numbers(items, sizes, n.result.dtype)]


def _positions(term: Term, start: int = 0) -> torch.Tensor:
    return torch.arange(start, start + len(term.items or ())).reshape(term.sizes or ())


def _broadcast(term: Term, sizes: tuple[int, ...]) -> list[Arg]:
    return [(term.items or ())[position] for position in _positions(term).expand(sizes).flatten().tolist()]


def _moved(n: Node, fold: Fold) -> list[Term] | None:
    """Run the op on the elements' positions, which shows where each one goes."""
    items: list[Arg] = []
    inputs = list(n.inputs)
    for index in range(len(inputs) if n.op_type == "Concat" else 1):
        inputs[index] = Term.of(_positions(n[index], len(items)))
        items += n[index].items or ()
    types = [reshaped(tensor_type(ELEMENTS[torch.int64], ()), Term(type).shape) for type in n.types]
    moved = fold(replace(n, inputs=inputs, types=types))
    if moved is None:
        return None
    return [whole_numbers(tuple(items[at] for at in term.items or ()), term.sizes or (), n.x.dtype) for term in moved]


def _divide(b: Builder, _n: Node, left: Arg, right: Arg) -> Arg:
    """ONNX rounds toward zero."""
    if right == 1:
        return left
    if not (b.is_non_negative(left) and b.is_non_negative(right)):
        return b.op("Int.float", b.op("div.int", left, right, type=FLOAT), type=INT)
    b.non_negative.add(quotient := b.op("floordiv.int", left, right, type=INT))
    return quotient


def _remainder(b: Builder, n: Node, left: Arg, right: Arg) -> Arg:
    if n.get("fmod") and not (b.is_non_negative(left) and b.is_non_negative(right)):
        return None
    rest = b.op("remainder.int", left, right, type=INT)
    if b.is_non_negative(right):
        b.non_negative.add(rest)
    return rest


def _equal(b: Builder, n: Node, left: Arg, right: Arg) -> Arg:
    """Exporters look for -1 among sizes, which are never negative."""
    if not isinstance(left, Value) and not isinstance(right, Value):
        return left == right
    if not isinstance(right, Value) and right < 0 and b.is_non_negative(left):
        return False
    return b.op("eq.bool" if n.x.dtype == torch.bool else "eq.int", left, right, type=BOOL)


def _extreme(name: str, b: Builder, _n: Node, *numbers: Arg) -> Arg:
    result = reduce(lambda left, right: b.op(f"prim::{name}.int", left, right, type=INT), numbers)
    if isinstance(result, Value) and (any if name == "max" else all)(map(b.is_non_negative, numbers)):
        b.non_negative.add(result)
    return result


def _test(kind: str, b: Builder, _n: Node, *operands: Arg) -> Arg:
    return b.op(kind, *operands, type=BOOL)


_ELEMENTWISE: dict[str, Callable[..., Arg]] = {
    "Add": lambda b, _, left, right: b.arithmetic("add", left, right),
    "Sub": lambda b, _, left, right: b.arithmetic("sub", left, right),
    "Mul": lambda b, _, left, right: b.arithmetic("mul", left, right),
    "Div": _divide,
    "Mod": _remainder,
    "Neg": lambda b, _, number: b.op("neg.int", number, type=INT),
    "Abs": lambda b, _, number: number if b.is_non_negative(number) else b.op("prim::abs.int", number, type=INT),
    "Min": partial(_extreme, "min"),
    "Max": partial(_extreme, "max"),
    "Equal": _equal,
    "Less": partial(_test, "lt.int"),
    "LessOrEqual": partial(_test, "le.int"),
    "Greater": partial(_test, "gt.int"),
    "GreaterOrEqual": partial(_test, "ge.int"),
    "Not": partial(_test, "__not__"),
    "And": partial(_test, "__and__.bool"),
    "Or": partial(_test, "__or__.bool"),
    "Where": lambda b, _, choice, first, second: None if isinstance(choice, Value) else first if choice else second,
}
