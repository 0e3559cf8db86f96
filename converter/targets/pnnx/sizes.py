"""A number that depends on free sizes, as pnnx computes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unjit.converter.targets.pnnx.forms import Form, formula
from unjit.passes.ir.sizes import LEAF, Size, Symbolic, Term, summed, value_of
from unjit.passes.small.graph import Node

_FORMULAS = {"add": "add", "sub": "sub", "mul": "mul", "neg": "neg", "truediv": "div", "pow": "pow"}
_FORMULAS |= {"floordiv": "floor_divide", "mod": "remainder", "trunc": "int", "int": "int"}
# The others keep TorchScript's names, as they do in pnnx.
_BUILTINS = {op: f"prim::{op}" for op in ("min", "max", "abs")} | {"float": "aten::Float"}
_BUILTINS |= {op: f"aten::__{op}__" for op in ("and", "or", "not")}


def form_of_number(number: Symbolic, readings: Mapping[Term, Node]) -> Form:
    term = number.term if isinstance(number, Size) else number
    if not isinstance(term, Term):
        assert isinstance(number, Size)
        return _polynomial(number)
    if term.op == LEAF:
        node = readings[term]
        return formula("size(@0,@1)", node.inputs[0], node["axis"]) if node.op == "dimension" else formula("@0", node)
    if term.op in _FORMULAS:
        operands = [
            x.args[0] if term.op == "truediv" and isinstance(x, Term) and x.op == "float" else x for x in term.args
        ]
        return formula(f"{_FORMULAS[term.op]}({','.join(f'@{at}' for at in range(len(operands)))})", *operands)
    return Form(_BUILTINS.get(term.op, f"aten::{term.op}"), inputs=list(term.args))


def _polynomial(size: Size) -> Form:
    *others, (product, factor) = sorted(size.parts.items(), key=lambda part: (not part[0], part[1] < 0))
    if others:
        return formula("sub(@0,@1)" if factor < 0 else "add(@0,@1)", summed(others), summed([(product, abs(factor))]))
    operands: tuple[Any, Any] = summed([(product, 1)]), factor
    if factor == 1:
        operands = summed([(product[:-1], 1)]), value_of(product[-1])
    return formula("mul(@0,@1)", *operands)
