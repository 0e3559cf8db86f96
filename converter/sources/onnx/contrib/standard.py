"""Write a definition as calls of standard ops: `g.Add(x, 1.0)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from onnx import NodeProto, helper

from unjit.converter.sources.onnx.builder import Builder, require
from unjit.converter.sources.onnx.terms import Dim, Node, Term, tensor_type
from unjit.passes.ir import Arg

OPSET = 23


class Standard:
    def __init__(self, b: Builder, translate: Callable[[NodeProto, list[Term | None]], list[Term]]) -> None:
        self.b, self._translate = b, translate

    def __getattr__(self, op_type: str) -> Callable[..., Term]:
        return partial(self._first, op_type)

    def _first(self, op_type: str, *operands: Any, **attributes: Any) -> Term:
        return self.several(op_type, 1, *operands, **attributes)[0]

    def several(self, op_type: str, count: int, *operands: Any, **attributes: Any) -> list[Term]:
        """A float gets the dtype of the first operand. Ints, and lists of them, are int64."""
        terms = [
            x
            if x is None or isinstance(x, Term)
            else Term.of(torch.tensor(x, dtype=operands[0].dtype if isinstance(x, float) else torch.int64))
            for x in operands
        ]
        for term in filter(None, terms):
            term.readers = term.readers or 1
        names = [f"input{at}" * bool(term) for at, term in enumerate(terms)]
        return self._translate(
            helper.make_node(op_type, names, [f"output{at}" for at in range(count)], **attributes), terms
        )

    def sum(self, *terms: Term | None) -> Term:
        first, *others = filter(None, terms)
        for other in others:
            first = self.Add(first, other)
        return first


def like(x: Term, value: Arg, shape: Sequence[Dim] | None) -> Term:
    """A term of the same dtype, for what no standard op has made."""
    return Term(tensor_type(x.element, shape), value)


class Definition(NamedTuple):
    """How to write one op with standard ops.

    A node with other inputs or attributes is refused, since a later onnxruntime may have extended the op.
    """

    write: Callable[[Standard, Node], Term | Sequence[Term | None]]  # an output that it cannot give is None
    inputs: int
    attributes: str = ""

    def outputs(self, g: Standard, n: Node) -> list[Term | None]:
        for name, value in n.attributes.items():
            require(name in self.attributes.split() or value in (0, "", "NONE"), f"with {name}")
        require(not any(n.inputs[self.inputs :]), f"with more than {self.inputs} inputs")
        made = self.write(g, n)
        results = [*([made] if isinstance(made, Term) else made), *[None] * len(n.wanted)][: len(n.wanted)]
        for at, (term, is_wanted) in enumerate(zip(results, n.wanted, strict=True)):
            require(term or not is_wanted, f"whose output {at + 1} is read")
        return results
