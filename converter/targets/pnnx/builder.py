"""Add nodes to a graph, and keep each symbol's operand right while memory is written to.

A pnnx graph has no writes. So `x[1:3] += 1` becomes a new slice, and a new `x` with that slice copied in;
any other view of `x` is taken again when it is next read.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from unjit.converter.inputs.specs import SHORT_NAMES
from unjit.converter.targets.pnnx.files import spelled
from unjit.converter.targets.pnnx.graph import ATTRIBUTE, EXPRESSION, Graph, Node, Operand
from unjit.converter.targets.pnnx.operators import bounds, formula
from unjit.converter.targets.pnnx.symbols import Form, Symbol, View, symbols_in
from unjit.converter.values import dtype_name, is_ordinary
from unjit.passes.ir.types import Instance, Member

_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_NAME_STEMS = {
    EXPRESSION: "pnnx_expr",
    ATTRIBUTE: "pnnx_fold",
    "pnnx.Input": "pnnx_input",
    "pnnx.Output": "pnnx_output",
}


class InexpressibleError(Exception):
    """Says what a pnnx graph cannot hold. Whoever knows the module adds it."""


class Builder:
    def __init__(self) -> None:
        self.graph: Graph = []

    def add(self, form: Form, outputs: Sequence[Operand]) -> Node:
        node = Node(form.type, form.name, outputs=list(outputs), weights=form.weights)
        for dtype in filter(None, (each.dtype for each in (*outputs, *form.weights.values()))):  # type: ignore[attr-defined]
            if dtype not in SHORT_NAMES:
                raise InexpressibleError(f"a tensor of {dtype_name(dtype)}")
        if form.type == EXPRESSION:
            text = form.args["expr"]
            node.params["expr"] = re.sub(r"@(\d+)", lambda at: self._term(form.inputs[int(at[1])], node), text)
        else:
            node.inputs = [self.operand(item) for item in form.inputs]
            for key, arg in form.args.items():
                if isinstance(arg, Operand) or any(symbols_in(arg)):
                    node.keys[key] = self.operand(arg)
                    node.inputs.append(node.keys[key])
                else:
                    node.params[key] = arg
        self.graph.append(node)
        return node

    def _term(self, value: Any, node: Node) -> str:
        if isinstance(value, tuple | list):
            return f"[{','.join(self._term(item, node) for item in value)}]"
        if isinstance(value, Instance | Member):
            raise InexpressibleError("an object or a member of an enum as a result")
        if not isinstance(value, Symbol | dict):
            return spelled(value)
        node.inputs.append(self.operand(value))
        return f"@{len(node.inputs) - 1}"

    def _result(self, form: Form, like: Symbol | None = None) -> Operand:
        return self.add(form, [like.new_operand() if like else Operand()]).outputs[0]

    def define(self, form: Form, symbols: Sequence[Symbol]) -> Node:
        node = self.add(form, [symbol.new_operand() for symbol in symbols])
        for symbol, operand in zip(symbols, node.outputs, strict=True):
            symbol.operand, symbol.version = operand, symbol.root.version
        return node

    def operand(self, value: Any) -> Operand:
        if isinstance(value, Operand):
            return value
        if isinstance(value, dict):
            return self._result(Form("prim::DictConstruct", inputs=[part for pair in value.items() for part in pair]))
        if not isinstance(value, Symbol):
            return self._result(formula("@0", value))
        root = value.root
        if root.spoiled_by:
            raise InexpressibleError(root.spoiled_by)
        if value.operand is None or value.version != root.version:
            if root.constant:
                value.operand, value.version = self._stored(value), root.version
            elif value.view:
                self.define(value.view.form, value.view.siblings)
        assert value.operand
        return value.operand

    def result_operand(self, value: Any) -> Operand:
        if isinstance(value, tuple):
            return self._result(Form("prim::TupleConstruct", inputs=[self.result_operand(item) for item in value]))
        return self.operand(value)

    def _stored(self, symbol: Symbol) -> Operand:
        tensor = symbol.samples[0]
        if not is_ordinary(tensor):
            raise InexpressibleError("a quantized or sparse weight")
        data = tensor if symbol.name else tensor.clone()  # what was computed may yet be written to
        if tensor.dim():
            return self._result(Form(ATTRIBUTE, weights={"data": data}, name=symbol.name), symbol)
        form = Form(ATTRIBUTE, weights={"data": data[None]}, name=symbol.name)  # a weight cannot have no axis
        return self._result(
            Form("torch.squeeze", {"input": self.add(form, [Operand((1,), data.dtype)]).outputs[0]}), symbol
        )

    def write(self, target: Symbol, form: Form) -> None:
        """Give the tensor the value that `form` computes. To be called before the samples change."""
        chain = [target]
        while view := chain[-1].view:
            chain.append(view.base)
        before = [self.operand(symbol) for symbol in chain]
        root = chain[-1]
        source = form.args.get("src") if form.type == "Tensor.copy" else None
        fits = isinstance(source, Symbol) and (source.sizes, source.dtype) == (target.sizes, target.dtype)
        value = self.operand(source) if fits else self._result(form, target)
        for symbol, old_base in zip(chain, before[1:], strict=False):
            assert symbol.view
            if (back := self._into_base(symbol.view, value, old_base)) is None:
                root.spoiled_by = f"a write through a view that aten::{symbol.view.op} made"
                break
            value = self._result(back, symbol.view.base)
        root.constant, root.operand = False, value
        root.version += 1

    def _into_base(self, view: View, value: Operand, old: Operand) -> Form | None:
        """The base's new value, from that of its view."""
        a = view.args
        if view.op in ("slice", "select"):
            where = bounds(a) if view.op == "slice" else {"dim": a["dim"], "select": a["index"]}
            copy = self._result(Form("Tensor.clone", inputs=[old]), view.base)
            return Form("Tensor.slice_copy", {"self": copy, "src": value, "start": 0, "end": 0, "step": 0} | where)
        if view.op in _RESHAPES:
            return Form("Tensor.reshape_as", {"input": value, "other": old})
        if view.op in ("t", "transpose"):
            return Form(view.form.type, view.form.args | {"input": value})
        if view.op == "permute":
            order = [axis % len(a["dims"]) for axis in a["dims"]]
            return Form("Tensor.permute", {"input": value, "dims": [order.index(axis) for axis in range(len(order))]})
        return None


def name_nodes(graph: Graph) -> None:
    """Layers and weights keep their paths. The others are numbered."""
    taken: set[str] = set()
    counts: Counter[str] = Counter()
    for node in graph:
        stem = re.sub(r"[\s=]", "_", node.name) or _NAME_STEMS.get(node.type) or node.type.rpartition("::")[2]
        name = stem if node.name else ""
        while not name or name in taken:
            name = f"{stem}_{counts[stem]}"
            counts[stem] += 1
        node.name = name
        taken.add(name)
