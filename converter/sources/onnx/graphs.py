"""Translate ONNX graphs, node by node, into one flat method."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    defs,
    helper,
)

from unjit.converter import limits
from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.sources.flat.paths import Path
from unjit.converter.sources.onnx import contrib
from unjit.converter.sources.onnx.builder import Builder, require
from unjit.converter.sources.onnx.contrib.standard import OPSET, Definition, Standard
from unjit.converter.sources.onnx.file import names_read
from unjit.converter.sources.onnx.inference import BROADCASTING, infer
from unjit.converter.sources.onnx.ops import RULES
from unjit.converter.sources.onnx.ordering import by_module
from unjit.converter.sources.onnx.patterns import recognize
from unjit.converter.sources.onnx.rewriting import RANDOM
from unjit.converter.sources.onnx.scopes import Scopes
from unjit.converter.sources.onnx.sizes import compute_with_numbers
from unjit.converter.sources.onnx.structure import all_nodes
from unjit.converter.sources.onnx.symbols import Symbols
from unjit.converter.sources.onnx.terms import SMALL, Dim, Node, RefusalError, Term, reshaped, shape_of
from unjit.passes.analysis.interpreter import Interpreter
from unjit.passes.ir import Arg, Attribute, Block, Value

_OWN_DOMAIN = ("", "ai.onnx")
_DEEPEST_CALL = 50
_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")  # torch raises if their result would be empty
UNKNOWN = Term(TypeProto())  # the result of a node that cannot be translated


class _BlockedError(Exception):
    """A subgraph holds an obstacle, which is on the list already."""


@dataclass
class _Frame:
    """What the nodes of one graph or function can see."""

    terms: ChainMap[str, Term | None]
    opset: int
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function's call
    depth: int = 0


@dataclass
class Subgraph:
    """An attribute that is a graph. `run` translates it, with these inputs, into the current block."""

    proto: GraphProto
    run: Callable[[Sequence[Term]], list[Term]]


class Translator:
    def __init__(self, model: ModelProto, builder: Builder, scopes: Scopes, symbols: Symbols) -> None:
        self.b = builder
        self.obstacles: list[tuple[str, Path]] = []
        self._model = model
        self._scopes = scopes
        self._symbols = symbols
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def main(self, inputs: Mapping[str, Term]) -> list[Term]:
        return self._graph(self._model.graph, inputs, _Frame(ChainMap(), _opset_of(self._model, 0)))

    def _graph(self, graph: GraphProto, inputs: Mapping[str, Term], outer: _Frame) -> list[Term]:
        frame = replace(outer, terms=outer.terms.new_child())
        for tensor in graph.initializer:
            try:
                frame.terms[tensor.name] = Term.stored(tensor, tensor.name)
            except RefusalError as refusal:
                frame.terms[tensor.name] = self._refuse(f"an initializer {refusal}")
            except (ValueError, TypeError) as error:
                raise InputError(f"the initializer {tensor.name} is damaged", str(error)) from error
        for sparse in graph.sparse_initializer:
            frame.terms[sparse.values.name] = self._refuse("a sparse initializer")
        frame.terms.update(inputs)
        declared = {info.name: info.type for info in graph.value_info}
        return self._nodes(by_module(graph.node), [output.name for output in graph.output], declared, frame)

    def _nodes(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], declared: Mapping[str, TypeProto], frame: _Frame
    ) -> list[Term]:
        readers = Counter([*outputs, *names_read(nodes)])
        around = self.b.scope
        for proto in nodes:
            scope = self._scopes.of(proto)
            is_within = scope is not None and scope[: len(around or ())] == (around or ())
            self.b.scope = scope if is_within else around
            wanted = [bool(name and readers[name]) for name in proto.output]
            for name, term in zip(proto.output, self._node(proto, wanted, frame), strict=False):
                self._complete_type(term, shape_of(declared[name]) if name in declared else None)
                term.readers += readers[name]
                frame.terms[name] = term
        self.b.scope = around
        return [self._look_up(name, frame) or UNKNOWN for name in outputs]

    def _complete_type(self, term: Term, declared: Sequence[Dim] | None) -> None:
        """Of the shape that the file declares, only the rank counts: its sizes may be the example's."""
        if term.value is None:
            return
        if term.shape is None and declared is not None:
            term.type = reshaped(term.type, [None] * len(declared))
        like = term.origin.x.shape if term.origin and term.origin.op_type in BROADCASTING else None
        term.type = self._symbols.complete(term.type, like)
        self.b.note_shape(term)
        if term.origin and term.origin.op_type in _WINDOWED:
            self.b.positive.update(term.shape[2:] if term.shape else ())

    def _look_up(self, name: str, frame: _Frame) -> Term | None:
        if name and name not in frame.terms:
            raise InputError(f"the model is not valid ONNX: {name!r} is read before any node produces it")
        return frame.terms[name] if name else None

    def _refuse(self, construct: str) -> Term:
        self.obstacles.append((construct, self.b.scope or ()))
        return UNKNOWN

    def _node(self, proto: NodeProto, wanted: list[bool], frame: _Frame) -> list[Term]:
        if len(self.b.scopes) > limits.OPS:
            raise UnsupportedError(f"the model is too large: it has more than {limits.OPS} ops")
        inputs = [self._look_up(name, frame) for name in proto.input]
        proto = _resolved(proto, frame.attributes)
        try:
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                return self._call(function, proto, inputs, frame)
            schema = _schema(proto.op_type, frame.opset) if proto.domain in _OWN_DOMAIN else None
            if schema is None or not (proto.op_type in RULES or _is_function(schema)):
                if not (definition := contrib.definition_of(proto.domain, proto.op_type)):
                    raise RefusalError("")
                if UNKNOWN not in inputs:
                    return self._defined(definition, proto, inputs, wanted, frame)
            elif UNKNOWN not in inputs:
                return self._standard(proto, schema, inputs, wanted, frame)
        except RefusalError as refusal:
            self._refuse(f"{_title(proto)} {refusal}".strip())
        except _BlockedError:
            pass
        self._survey(proto)
        return [UNKNOWN] * len(proto.output)

    def _defined(
        self, definition: Definition, proto: NodeProto, inputs: list[Term | None], wanted: list[bool], frame: _Frame
    ) -> list[Term]:
        def translate(node: NodeProto, operands: list[Term | None]) -> list[Term]:
            schema, inner = defs.get_schema(node.op_type, OPSET), replace(frame, opset=OPSET, attributes={})
            results = self._standard(node, schema, operands, [True] * len(node.output), inner)
            if UNKNOWN in results:
                raise _BlockedError
            for term in results:
                self._complete_type(term, None)
            return results

        n = Node(proto.op_type, 1, inputs, [], {a.name: _plain(a) for a in proto.attribute}, wanted, self.b.scope)
        return [term or UNKNOWN for term in definition.outputs(Standard(self.b, translate), n)]

    def _survey(self, proto: NodeProto) -> None:
        """Name the unknown ops in the subgraphs of a node that cannot be translated."""
        for inner in list(all_nodes([proto]))[1:]:
            schema = _schema(inner.op_type, defs.onnx_opset_version()) if inner.domain in _OWN_DOMAIN else None
            is_known = schema and (inner.op_type in RULES or _is_function(schema))
            is_known = is_known or contrib.definition_of(inner.domain, inner.op_type) is not None
            if not is_known and (inner.domain, inner.op_type, inner.overload) not in self._functions:
                self.obstacles.append((_title(inner), self._scopes.of(inner) or self.b.scope or ()))

    def _standard(
        self, proto: NodeProto, schema: defs.OpSchema, inputs: list[Term | None], wanted: list[bool], frame: _Frame
    ) -> list[Term]:
        attributes = _defaults(schema) | {a.name: self._attribute(a, frame) for a in proto.attribute}
        names = [formal.name for formal in schema.inputs]
        n = Node(proto.op_type, schema.since_version, inputs, names, attributes, wanted, self.b.scope)
        n.types = infer(schema, proto, inputs, frame.opset)
        for term in (*n.operands, *map(Term, n.types)):
            if term.element:
                term.dtype  # noqa: B018 (it refuses strings)
        require(not n.get("broadcast") or "axis" not in attributes, "with the broadcasting of opsets before 7")
        if n.op_type == "Identity" and n.x.name:  # an exporter's way to store equal weights once
            return [replace(n.x, name=proto.output[0], const=n.x.const.clone())]  # type: ignore[union-attr]
        try:
            require(n.op_type in RULES, "")
            return self._fold(n) or compute_with_numbers(self.b, n, self._fold) or self._by_rule(n)
        except RefusalError:
            if (function := _function_of(schema, proto, inputs, frame.opset)) is None:
                raise
        given = {attribute.name for attribute in proto.attribute}
        call = NodeProto()
        call.CopyFrom(proto)
        call.attribute.extend(a.default_value for name, a in schema.attributes.items() if name not in given)
        results = self._call(function, call, inputs, frame)
        return [
            replace(term, type=type) if term.value and term.shape is None and shape_of(type) is not None else term
            for term, type in zip(results, n.types, strict=False)
        ]

    def _attribute(self, attribute: AttributeProto, frame: _Frame) -> Any:
        if attribute.type != AttributeProto.GRAPH:
            return _plain(attribute)
        names = [info.name for info in attribute.g.input]
        inner = replace(frame, depth=frame.depth + 1)

        def run(inputs: Sequence[Term]) -> list[Term]:
            if len(inputs) != len(names):
                raise InputError(
                    f"the model is not valid ONNX: a subgraph takes {len(names)} inputs, not {len(inputs)}"
                )
            results = self._graph(attribute.g, dict(zip(names, inputs, strict=True)), inner)
            if UNKNOWN in results:
                raise _BlockedError
            return results

        return Subgraph(attribute.g, run)

    def _by_rule(self, n: Node) -> list[Term]:
        made = recognize(self.b, n) or RULES[n.op_type](self.b, n)
        results = made if isinstance(made, list) else [made]
        return [
            r if isinstance(r, Term) else Term(type, r, origin=n) for r, type in zip(results, n.types, strict=False)
        ]

    def _fold(self, n: Node) -> list[Term] | None:
        """Compute a node now, if it makes small tensors of constants."""
        if (
            n.op_type in (*RANDOM, "DequantizeLinear")
            or not n.operands
            or any(term.const is None or term.is_weight for term in n.operands)
        ):
            return None
        if any((count := Term(type).numel) is None or count > SMALL for type in n.types):
            return None
        with self.b.inside(block := Block(self.b.block.owner)):
            terms = self._by_rule(n)
            block.results = [self.b.arg(term) for term in terms]
        try:
            tensors = _Folder().run_block(block, [], {})
        except (RuntimeError, IndexError, ValueError):  # it stays, and raises if it is ever reached
            return None
        return [
            Term.of(tensor.contiguous(), term.element) if isinstance(tensor, torch.Tensor) else UNKNOWN
            for tensor, term in zip(tensors, terms, strict=True)
        ]

    def _call(self, function: FunctionProto, call: NodeProto, inputs: list[Term | None], frame: _Frame) -> list[Term]:
        require(frame.depth < _DEEPEST_CALL, "that calls itself, or is nested too deeply")
        terms = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute) if a.type}
        inner = _Frame(ChainMap(terms), _opset_of(function, frame.opset), attributes, frame.depth + 1)
        outputs = [name * bool(given) for name, given in zip(function.output, call.output, strict=False)]
        return self._nodes(function.node, outputs, {}, inner)


class _Folder(Interpreter):
    """Runs ops that write nothing."""

    def __init__(self) -> None:
        self.watch = None

    def read(self, arg: Arg, values: dict[Value, Any]) -> Any:
        return arg.value if isinstance(arg, Attribute) else super().read(arg, values)


def _title(proto: NodeProto) -> str:
    return f"{'onnx' if proto.domain in _OWN_DOMAIN else proto.domain}::{proto.op_type}"


def _opset_of(body: ModelProto | FunctionProto, otherwise: int) -> int:
    return next((opset.version for opset in body.opset_import if opset.domain in _OWN_DOMAIN), otherwise)


def _resolved(proto: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """The node, with the attributes that it takes from its function's call."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    node = NodeProto()
    node.CopyFrom(proto)
    del node.attribute[:]
    for attribute in proto.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            node.attribute.append(source)
            node.attribute[-1].name = attribute.name
    return node


def _plain(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in _as_list(value)]
    return tuple(items) if isinstance(value, list) else items[0]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@cache
def _schema(op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None


@cache
def _defaults(schema: defs.OpSchema) -> dict[str, Any]:
    return {name: _plain(a.default_value) for name, a in schema.attributes.items() if a.default_value.type}


def _is_function(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def _function_of(schema: Any, proto: NodeProto, inputs: list[Term | None], opset: int) -> FunctionProto | None:
    """The standard's own definition of an op, in terms of simpler ones."""
    if versions := schema.function_opset_versions:
        version = max((each for each in versions if each <= opset), default=min(versions))
        body = schema.get_function_with_opset_version(version)
    elif versions := schema.context_dependent_function_opset_versions:
        version = max((each for each in versions if each <= opset), default=min(versions))
        types = [(term.type if term else TypeProto()).SerializeToString() for term in inputs]
        body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    else:
        return None
    function = FunctionProto.FromString(body)
    return function if function.node else None
