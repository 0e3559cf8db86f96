"""Make a pnnx graph of a lowering that has kept torch's ops whole."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from unjit.converter.inputs.specs import SHORT_NAMES
from unjit.converter.targets.pnnx import graph as pnnx
from unjit.converter.targets.pnnx.expressions import fused
from unjit.converter.targets.pnnx.files import spelled
from unjit.converter.targets.pnnx.forms import Form, formula, operands_in, sizes_of
from unjit.converter.targets.pnnx.graph import ATTRIBUTE, EXPRESSION, INPUT, OUTPUT, Operand, without_dead_nodes
from unjit.converter.targets.pnnx.keeping import Kept, weights_of
from unjit.converter.targets.pnnx.layers import as_layer, with_padding_modes
from unjit.converter.targets.pnnx.operators import bounds, form_of, form_of_builtin
from unjit.converter.targets.pnnx.sizes import form_of_number
from unjit.converter.values import dtype_name, is_ordinary, tensors
from unjit.passes.analysis.standard_layers import layer_class
from unjit.passes.ir import Program, builtins, traits
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Symbolic, leaves_in
from unjit.passes.small.graph import Graph, Node, Obstacle, Refusal, in_order

_NAME_STEMS = {
    EXPRESSION: "pnnx_expr",
    ATTRIBUTE: "pnnx_fold",
    "pnnx.Input": "pnnx_input",
    "pnnx.Output": "pnnx_output",
}


class Builder:
    def __init__(self, program: Program, lowered: Graph) -> None:
        self._lowered, self._modules = lowered, {module.path: module for module in program.root.walk()}
        self._graph: pnnx.Graph = []
        self._operands: dict[Node | Symbolic, Operand] = {}
        self.kept: dict[pnnx.Node, Callable[..., Any]] = {}  # how to run each node that stands for a user's module

    def graph(self) -> pnnx.Graph:
        """Raises a `Refusal`."""
        for node in in_order([*self._lowered.inputs, *self._lowered.outputs], sources=self._sources):
            try:
                if node.op == "input":
                    self._define(Form(INPUT), [node])
                elif node.op == "call":
                    self._call(node)
            except Limit as limit:
                raise Refusal(Obstacle.of(node.origin, limit)) from None
        graph = fused(without_dead_nodes(with_padding_modes(self._graph)))
        _name_nodes(graph)
        return graph

    def _sources(self, node: Node) -> tuple[Node, ...]:
        leaves = sorted(leaves_in(node.attrs.get("args")), key=lambda leaf: leaf.serial)
        return *node.inputs, *(self._lowered.readings[leaf] for leaf in leaves)

    def _call(self, call: Node) -> None:
        if call["kind"] == "results":
            for result in call["args"]["results"]:
                self._add(Form(OUTPUT, inputs=[self._returned(result)]), [])
        elif call["kind"] == "module":
            self._module(call, call["kept"])
        else:
            self._define(self._form(call), call["results"])

    def _module(self, call: Node, kept: Kept) -> None:
        args, results = call["args"], call["results"]
        if attention := kept.attention:
            mask = {key: call.inputs[at] for key, at in attention.mask.items()}
            data = [call.inputs[at] for at in attention.data]
            form = Form(kept.type, attention.settings | mask, data, kept.weights, kept.module.path)
            self._define(form, [results[at] for at in attention.results])
        else:
            node = self._define(Form(kept.type, {}, list(args.values()), kept.weights, kept.module.path), results)
            self.kept[node] = lambda *given: list(tensors(kept.run(dict(zip(args, given, strict=True)))))

    def _form(self, call: Node) -> Form:
        op, args, result = call.attrs.get("op"), call["args"], call["results"][0]
        qualified = traits.base_of(call["kind"])
        if op is None and qualified.endswith("_scatter"):  # a write through a view
            place = bounds(args) if "start" in args else {"dim": args["dim"], "select": args["index"]}
            copy = self._add(Form("Tensor.clone", inputs=[args["self"]]), [_like(result)]).outputs[0]
            return Form(
                "Tensor.slice_copy", {"self": copy, "src": args["src"], "start": 0, "end": 0, "step": 0} | place
            )
        if op and qualified == "prim::CallPython":
            prefix = "F" if op.callee.__module__ == "torch.nn.functional" else "torch"
            return Form(f"{prefix}.{op.callee.__name__}", args)
        if op and qualified == "prim::CallLayer":
            cls, settings = op.layer.recipe
            masks = {key: arg for key, arg in args.items() if key.endswith("mask") and arg is not None}
            inputs = list(operands_in([arg for key, arg in args.items() if key not in masks]))
            return Form(f"nn.{cls.__name__}", settings | masks, inputs, weights_of(op.layer), op.layer.path)
        if op and builtins.is_builtin(op.kind):
            return form_of_builtin(qualified, args, result)
        function, module = (
            form_of(qualified, args, result),
            self._modules.get(call.origin.module if call.origin else ""),
        )
        module = module if module and op and (op.layer or layer_class(module)) else None
        layer = as_layer(qualified.removeprefix("aten::"), args, function, module)
        if layer and module:
            layer.name = module.path
        return layer or function

    def _define(self, form: Form, results: Sequence[Node]) -> pnnx.Node:
        node = self._add(form, list(map(_like, results)))
        self._operands |= dict(zip(results, node.outputs, strict=True))
        return node

    def _add(self, form: Form, outputs: Sequence[Operand]) -> pnnx.Node:
        node = pnnx.Node(form.type, form.name, outputs=list(outputs), weights=form.weights)
        for dtype in [*(each.dtype for each in outputs), *(weight.dtype for weight in form.weights.values())]:
            if dtype and dtype not in SHORT_NAMES:
                raise Limit(f"a tensor of {dtype_name(dtype)}")
        if form.type == EXPRESSION:
            text = form.args["expr"]
            node.params["expr"] = re.sub(r"@(\d+)", lambda at: self._term(form.inputs[int(at[1])], node), text)
        else:
            node.inputs = list(map(self._operand, form.inputs))
            for key, arg in form.args.items():
                if list(operands_in(arg)):
                    node.keys[key] = self._operand(arg)
                    node.inputs.append(node.keys[key])
                else:
                    node.params[key] = arg
        self._graph.append(node)
        return node

    def _term(self, value: Any, node: pnnx.Node) -> str:
        if isinstance(value, tuple | list):
            return f"[{','.join(self._term(item, node) for item in value)}]"
        if not isinstance(value, Node | Symbolic | dict):
            return spelled(value)
        node.inputs.append(self._operand(value))
        return f"@{len(node.inputs) - 1}"

    def _value(self, form: Form) -> Operand:
        """Add a node that gives no tensor."""
        return self._add(form, [Operand()]).outputs[0]

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, Operand):
            return value
        if isinstance(value, dict):
            return self._value(Form("prim::DictConstruct", inputs=[part for pair in value.items() for part in pair]))
        if not isinstance(value, Node | Symbolic):
            return self._value(formula("@0", value))
        if value not in self._operands:
            if isinstance(value, Symbolic):
                self._operands[value] = self._value(form_of_number(value, self._lowered.readings))
            else:
                self._store(value)
        return self._operands[value]

    def _returned(self, value: Any) -> Operand:
        if isinstance(value, tuple):
            return self._value(Form("prim::TupleConstruct", inputs=list(map(self._returned, value))))
        return self._operand(value)

    def _store(self, constant: Node) -> None:
        data, name = constant["data"], constant.attrs.get("name", "")
        if not is_ordinary(data):
            raise Limit("a quantized or sparse weight")
        form = Form(ATTRIBUTE, weights={"data": data if data.dim() else data[None]}, name=name)
        if not data.dim():  # a weight cannot have no axis
            form = Form("torch.squeeze", {"input": self._add(form, [Operand((1,), data.dtype)]).outputs[0]})
        self._define(form, [constant])


def _like(node: Node) -> Operand:
    return Operand() if node.attrs.get("is_number") else Operand(sizes_of(node), node.dtype)


def _name_nodes(graph: pnnx.Graph) -> None:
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
