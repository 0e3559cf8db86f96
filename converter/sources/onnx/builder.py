"""Append ops to one flat method, and turn what is known of a term into an argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from onnx import TensorProto

from unjit.converter.sources.flat.paths import Path
from unjit.converter.sources.onnx.symbols import name_of
from unjit.converter.sources.onnx.terms import DTYPES, Dim, Node, RefusalError, Term, ir_type, shortest
from unjit.passes.analysis.effects import declare_pure
from unjit.passes.ir import Arg, Attribute, Block, Module, Op, Value, map_leaves
from unjit.passes.ir.schemas import make_op
from unjit.passes.ir.types import BOOL, FLOAT, INT, TENSOR, Type, list_of

# Gives the node's outputs: a term or a value, or a list of them.
Rule: TypeAlias = Callable[["Builder", Node], Any]


class Builder:
    """Arguments may be terms, which stand for their tensors. Stored tensors belong to no module yet."""

    def __init__(self, block: Block, root: Module) -> None:
        self.block = block
        self.root = root
        self.scope: Path | None = None
        self.scopes: dict[Op, Path | None] = {}
        self.non_negative: set[Value] = set()
        self.float32: set[Value] = set()
        self.positive: set[Dim] = set()
        self.symbols: dict[Value, str] = {}
        self.shapes: dict[Value, tuple[Dim, ...]] = {}
        self._sizes: dict[tuple[Dim, Block, Path | None], Value] = {}
        self._stored: dict[Term, Attribute] = {}
        self._transposed: dict[Term, Term] = {}

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def add(self, op: Op) -> Op:
        self.scopes[op] = self.scope
        return self.block.append(op)

    def ops(self, name: str, types: Sequence[Type], *args: Arg, **keywords: Arg) -> list[Value]:
        kind = name if "::" in name else f"aten::{name}"
        named = {key: self.arg(arg) for key, arg in keywords.items()}
        return self.add(make_op(kind, *map(self.arg, args), types=types, **named)).results

    def op(self, name: str, *args: Arg, type: Type = TENSOR, **keywords: Arg) -> Value:
        """An aten op, called as in Python: `op("permute", x, (1, 0))`."""
        return self.ops(name, [type], *args, **keywords)[0]

    def prim(self, name: str, types: Sequence[Type], /, **args: Arg) -> list[Value]:
        return self.add(Op(f"prim::{name}", {key: self.arg(arg) for key, arg in args.items()}, types)).results

    def calls(self, function: Callable[..., Any], types: Sequence[Type], *args: Arg, **keywords: Arg) -> list[Value]:
        declare_pure(function)
        bound = inspect.signature(function).bind(*args, **keywords).arguments
        named = {name: self.arg(arg) for name, arg in bound.items()}
        return self.add(Op("prim::CallPython", named, types, callee=function)).results

    def call(self, function: Callable[..., Any], *args: Arg, **keywords: Arg) -> Value:
        """Call a helper from `converter/runtime`, whose source is then copied into model.py."""
        return self.calls(function, [TENSOR], *args, **keywords)[0]

    def arg(self, arg: Arg) -> Arg:
        return map_leaves(arg, lambda leaf: self._materialized(leaf) if isinstance(leaf, Term) else leaf)

    def _materialized(self, term: Term) -> Arg:
        if term.value is not None:
            return term.value
        if term.parts is not None:
            return self.prim("ListConstruct", [ir_type(term.type)], items=term.parts)[0]
        if term.const is not None:
            if term not in self._stored:
                role: Any = "parameter" if term.is_weight else "buffer" if term.is_named else "constant"
                self._stored[term] = Attribute(self.root, term.name if term.is_named else "", term.const, role)
            return self._stored[term]
        assert term.items is not None
        dtype = None if term.dtype in (torch.int64, torch.bool) else term.dtype
        if not term.rank:
            return self.op("tensor.bool" if term.dtype == torch.bool else "tensor.int", term.items[0], dtype=dtype)
        flat = self.op("tensor", term.items, dtype=dtype)
        return flat if term.rank == 1 else self.op("reshape", flat, term.dims)

    def kept_as(self, term: Term | None, name: str) -> Arg:
        """A weight whose own name says nothing becomes a buffer of this name."""
        if term and term.const is not None and not term.is_named:
            return self._stored.setdefault(term, Attribute(self.root, name, term.const, "buffer"))
        return term

    def owned(self, term: Term) -> Arg:
        """The term as a result that the caller may modify: a constant is cloned."""
        return self.op("clone", term) if term.const is not None else self.arg(term)

    def transposed(self, weight: Term) -> Term:
        assert weight.const is not None
        if weight not in self._transposed:
            self._transposed[weight] = Term.of(weight.const.T.contiguous(), name=weight.name)
        return self._transposed[weight]

    def cast(self, x: Arg, dtype: torch.dtype) -> Arg:
        return x if isinstance(x, Term) and x.dtype == dtype else self.op("to.dtype", x, dtype)

    # Numbers

    def number(self, term: Term) -> Arg:
        """The one element of a term, read from the tensor at run time if need be."""
        if (known := known_number(term)) is not None:
            return known
        if term.dtype == torch.bool:
            return self.op("Bool.Tensor", term, type=BOOL)
        is_float = term.dtype.is_floating_point
        return self.op("Float.Tensor" if is_float else "Int.Tensor", term, type=FLOAT if is_float else INT)

    def numbers(self, term: Term) -> Arg:
        """The elements of a term of rank 0 or 1: a tuple if their count is known, and else a list."""
        if term.items is not None:
            return term.items
        if term.const is not None:
            return tuple(term.const.flatten().tolist())
        if term.numel in (0, 1):
            return tuple(self.number(term) for _ in range(term.numel))
        item = FLOAT if term.dtype.is_floating_point else INT
        (listed,) = self.prim("ToList", [list_of(item)], self=term)
        return listed if term.numel is None else tuple(self.prim("Unpack", [item] * term.numel, self=listed))

    def listed(self, term: Term | None) -> Arg:
        """The elements of a term, for a support function: as one list, unless they are known one by one."""
        if term is None or term.items is not None or term.const is not None:
            return term and self.numbers(term)
        return self.prim("ToList", [list_of(FLOAT if term.dtype.is_floating_point else INT)], self=term)[0]

    def size(self, x: Term, axis: int) -> Arg:
        dim = x.shape[axis] if x.shape else None
        if isinstance(dim, int):
            return dim
        if (known := self._sizes.get((dim, self.block, self.scope))) is not None:
            return known
        size = self.op("size.int", x, axis, type=INT)
        self.non_negative.add(size)
        if dim:
            size.name = name_of(dim)
            self._sizes[dim, self.block, self.scope], self.symbols[size] = size, dim
        return size

    def note_shape(self, term: Term) -> None:
        if isinstance(term.value, Value) and term.value.comes_from("prim::CallPython") and term.value.type == TENSOR:
            term.value.dtype = DTYPES.get(term.element)
        if isinstance(term.value, Value) and (shape := term.shape) is not None:
            self.shapes[term.value], term.value.rank = shape, len(shape)
            self.float32.update([term.value] * (term.element == TensorProto.FLOAT))

    def dims(self, sizes: Sequence[Arg]) -> list[Dim]:
        """The shape that these sizes describe. A negative size, which is to be inferred, is unknown."""
        return [self.symbols.get(size) if isinstance(size, Value) else size if size >= 0 else None for size in sizes]

    def is_non_negative(self, number: Arg) -> bool:
        return number in self.non_negative if isinstance(number, Value) else number >= 0

    def arithmetic(self, name: str, left: Arg, right: Arg) -> Arg:
        """`add`, `sub` or `mul` of two ints."""
        if not isinstance(left, Value) and not isinstance(right, Value):
            return {"add": left + right, "sub": left - right, "mul": left * right}[name]
        if right == (name == "mul"):
            return left
        if name != "sub" and left == (name == "mul"):
            return right
        result = self.op(f"{name}.int", left, right, type=INT)
        if name != "sub" and self.is_non_negative(left) and self.is_non_negative(right):
            self.non_negative.add(result)
        return result

    def product(self, numbers: Sequence[Arg]) -> Arg:
        result: Arg = 1
        for number in numbers:
            result = self.arithmetic("mul", result, number)
        return result


def known_number(term: Term) -> Arg:
    """The one element of a term, if no tensor has to be read for it."""
    if term.numel != 1:
        return None
    if term.const is not None:
        number = term.const.item()
        return shortest(number) if term.dtype == torch.float32 else number
    return term.items[0] if term.items else None


def literals(term: Term | None) -> tuple[Any, ...] | None:
    """The elements of a constant."""
    return None if term is None or term.const is None else tuple(term.const.flatten().tolist())


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise RefusalError(otherwise)
