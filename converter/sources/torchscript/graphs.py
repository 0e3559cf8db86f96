"""Translate the nodes of one TorchScript graph into ops."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from unjit.converter.sources.canonical import canonical, rank_required
from unjit.converter.sources.torchscript.reading.graph import Graph, Node, Symbol
from unjit.converter.sources.torchscript.reading.objects import Saved
from unjit.converter.sources.torchscript.reading.unit import is_library, unmangled
from unjit.converter.sources.torchscript.tree import Placed
from unjit.passes.ir import Arg, Block, Module, Op, Value, leaves, rename
from unjit.passes.ir.schemas import arguments_of, decode_enum, enums_of, takes_more
from unjit.passes.ir.types import ANY, BOOL, DEVICE, INT, Type

if TYPE_CHECKING:
    from unjit.converter.sources.torchscript.calls import Linker

_NO_LIMIT = 2**63 - 1
_PASS_THROUGH = {"prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::wait", "prim::awaitable_wait"}
_CONTEXTS = {"torch.autograd.grad_mode.no_grad": torch.no_grad}


class ObstacleError(Exception):
    """A construct that has no counterpart in the IR."""


class GraphReader:
    """Appends to `block`. `scope` is the module whose method is being built, if it is a module's."""

    def __init__(self, linker: Linker, scope: Module | None, block: Block) -> None:
        self.linker = linker
        self.scope = scope
        self.block = block
        self.known: dict[Symbol, Arg] = {}  # a module is a `Placed`
        self._names: set[str] = set()

    def read(self, graph: Graph, args: Sequence[Arg]) -> Arg:
        """Append the graph's ops, and return its result."""
        (result,) = self.read_block(graph, args, self.block)
        return result

    def inline(self, graph: Graph, args: Sequence[Arg]) -> Arg:
        return type(self)(self.linker, self.scope, self.block).read(graph, args)

    def read_block(self, source: Graph, args: Sequence[Arg], block: Block) -> list[Arg]:
        self.bind(source.inputs, args)
        outer, self.block = self.block, block
        for node in source.nodes:
            args = list(map(self.argument, node.inputs))
            try:
                results = self.translate(node.kind, node, args)
            except (ObstacleError, NotImplementedError) as obstacle:
                results = self.refuse(node, str(obstacle))
            self.bind(node.outputs, results)
        self.block = outer
        return list(map(self.argument, source.outputs))

    def argument(self, symbol: Symbol) -> Arg:
        if symbol.value is ...:
            return self.known[symbol]
        if symbol.type.name == "Enum":
            self.linker.definitions.type_of(symbol.type)
        return symbol.value

    def refuse(self, node: Node, construct: str) -> list[Arg]:
        """Note the obstacle and read on, so that the user hears of all at once."""
        assert self.linker.current
        self.linker.obstacles.append((construct, self.linker.current))
        return list(self.add("prim::Uninitialized", {}, self.types(node)))

    def bind(self, symbols: Sequence[Symbol], args: Sequence[Arg]) -> None:
        for symbol, arg in zip(symbols, args, strict=True):
            self.known[symbol] = arg
            hint = symbol.name and self.hint(symbol.name)
            if isinstance(arg, Value) and arg.name is None:
                arg.name = hint

    def hint(self, name: str) -> str | None:
        """The author's name for a value. Saving appends a counter to a name that is assigned again."""
        self._names.add(name)
        stems = (name[:length] for length in range(len(name.rstrip("0123456789")), len(name)))
        return useful_name(next((stem for stem in stems if stem in self._names), name))

    def types(self, node: Node) -> list[Type]:
        return [self.linker.definitions.type_of(symbol.type) for symbol in node.outputs]

    def add(self, kind: str, args: dict[str, Arg], types: Sequence[Type], **more: Any) -> list[Value]:
        if any(isinstance(leaf, Placed) for leaf in leaves(tuple(args.values()))):
            raise ObstacleError(f"a module used as a value ({kind})")
        return self.block.append(Op(kind, args, types, **more)).results

    def translate(self, kind: str, node: Node, args: list[Arg]) -> Sequence[Arg]:
        """Return what stands for each output of the node."""
        match kind:
            case "prim::Constant":
                return [self._constant(node)]
            case "prim::GetAttr" if isinstance(args[0], Placed):
                return [self.attribute(args[0], node)]
            case "prim::SetAttr" if isinstance(args[0], Placed):
                attribute = self.linker.attribute(args[0], node.detail)
                return self.add(kind, {"attribute": attribute, "value": args[1]}, ())
            case "prim::GetAttr":
                return self.add("prim::GetField", {"self": args[0], "name": node.detail}, self.types(node))
            case "prim::SetAttr":
                return self.add("prim::SetField", {"self": args[0], "name": node.detail, "value": args[1]}, ())
            case "prim::CallMethod" | "prim::CallFunction":
                return self.call(node, args)
            case "prim::With":
                return self._with(node, args[0])
            case "prim::If":
                return self.branch(node, args[0])
            case "prim::Loop":
                return self._loop(node, args)
            case "prim::ListConstruct" if all(map(self.only_reads, node.outputs[0].uses)):
                return [tuple(args)]
            case "prim::ListConstruct" | "prim::TupleConstruct":
                return self.add(kind, {"items": tuple(args)}, self.types(node))
            case "prim::DictConstruct":
                return self.add(kind, {"keys": tuple(args[::2]), "values": tuple(args[1::2])}, self.types(node))
            case "prim::Unpack":
                items = known_items(args[0])
                if items is not None and len(items) == len(node.outputs):
                    return items
                return self.add("prim::Unpack", {"self": args[0]}, self.types(node))
            case "prim::isinstance":
                types = tuple(map(self.linker.definitions.type_of, node.detail))
                return self.add("prim::IsInstance", {"self": args[0], "types": types}, [BOOL])
            case "prim::tolist":
                return self.add("prim::ToList", {"self": args[0]}, self.types(node))
            case "prim::CreateObject" if is_library(name := node.outputs[0].type.qualified):
                if unmangled(name) not in _CONTEXTS:
                    raise ObstacleError(f"an object of class {unmangled(name)}")
                return self.add("prim::CallPython", {}, [ANY], callee=_CONTEXTS[unmangled(name)])
            case "prim::CreateObject":
                self.linker.read_class(node.outputs[0].type)
                return self.add(kind, {}, self.types(node))
            case "prim::Uninitialized":
                return self.add(kind, {}, self.types(node))
            case "prim::ModuleContainerIndex":
                return [(args[0], args[1])]  # only ever called: see `Linker.call_indexed`
            case _ if kind in _PASS_THROUGH:
                return args
        return self.operator(node, args)

    def operator(self, node: Node, args: list[Arg]) -> Sequence[Arg]:
        kind = node.overload
        assert kind
        formal = arguments_of(kind)
        named = {a.name: decode_enum(enum, arg) for a, enum, arg in zip(formal, enums_of(kind), args, strict=False)}
        if takes_more(kind):
            named["rest"] = tuple(args[len(formal) :])
        results = self.add(*canonical(kind, named), self.types(node))
        if results and (rank := rank_required(kind, named)):
            results[0].rank = rank
        return results

    def call(self, node: Node, args: list[Arg]) -> Sequence[Arg]:
        return [self.linker.call(self, node, args)]

    def only_reads(self, use: tuple[Node | None, int]) -> bool:
        """Whether this use of a list neither changes it nor keeps it."""
        user, place = use
        if user is None or user.overload is None:
            return user is not None and user.kind == "prim::CallFunction" and is_library(user.detail.name)
        return _is_read_as_a_list(user.overload, place)

    def attribute(self, owner: Placed, node: Node) -> Arg:
        name = node.detail
        if name in owner.module.children:
            return owner.child(name)
        attribute = self.linker.attribute(owner, name)
        if name == "training" or self.linker.is_reassigned(owner, name):
            return self.add("prim::GetAttr", {"attribute": attribute}, [attribute.type])[0]
        return attribute

    def _constant(self, node: Node) -> Arg:
        (symbol,), (type,), value = node.outputs, self.types(node), self.linker.store.constant(node.detail)
        if type == DEVICE and all(user and user.kind in ("aten::eq", "aten::ne") for user, _ in symbol.uses):
            return value  # a question about the device, not a move to it
        if type.name == "list" and all(map(self.only_reads, symbol.uses)):
            return tuple(self.literal(item, type.items[0]) for item in value)
        return self.literal(value, type)

    def literal(self, value: Any, type: Type) -> Arg:
        """An argument that stands for a value known while reading."""
        if isinstance(value, (torch.Tensor, torch.ScriptObject)):
            if self.scope is None:
                raise ObstacleError("a tensor constant outside a module")
            return self.linker.constant(self.scope, value, type)
        if isinstance(value, Saved):
            raise ObstacleError(f"a constant of class {unmangled(value.class_name)}")
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if type.name == "Optional" and value is not None:
            return self.literal(value, type.items[0])
        if isinstance(value, dict):
            keys = tuple(self.literal(key, type.items[0]) for key in value)
            values = tuple(self.literal(item, type.items[1]) for item in value.values())
            return self.add("prim::DictConstruct", {"keys": keys, "values": values}, [type])[0]
        if isinstance(value, (list, tuple)):
            is_list = isinstance(value, list)
            items = tuple(map(self.literal, value, type.items * len(value) if is_list else type.items))
            return self.add("prim::ListConstruct" if is_list else "prim::TupleConstruct", {"items": items}, [type])[0]
        return value

    def branch(self, node: Node, condition: Arg) -> Sequence[Arg]:
        if isinstance(condition, bool):
            return self.read_block(node.blocks[not condition], (), self.block)
        op = self.block.append(Op("prim::If", {"condition": condition}, self.types(node)))
        for source in node.blocks:
            self._fill(op.add_block(), source)
        return op.results

    def _loop(self, node: Node, args: list[Arg]) -> Sequence[Arg]:
        trips, condition, *carried = args
        named = {"trips": None if trips == _NO_LIMIT else trips, "condition": condition, "carried": tuple(carried)}
        op = self.block.append(Op("prim::Loop", named, self.types(node)))
        body = op.add_block()
        for type in (INT, *self.types(node)):
            body.add_param(type)
        self._fill(body, node.blocks[0])
        return op.results

    def _fill(self, block: Block, source: Graph) -> None:
        results = self.read_block(source, block.params, block)
        if any(isinstance(result, Placed) for result in results):
            raise ObstacleError("a module chosen at run time")
        block.results = results

    def _with(self, node: Node, context: Arg) -> Sequence[Arg]:
        """Its block passes on all that it defines."""
        op = self.block.append(Op("prim::With", {"context": context}, ()))
        body, (source,) = op.add_block(), node.blocks
        self.read_block(source, [body.add_param(self.linker.definitions.type_of(source.inputs[0].type))], body)
        body.results = [*body.params, *(result for inner in body.ops for result in inner.results)]
        op.results = [Value(op, inner.type, inner.name) for inner in body.results]
        outside = dict(zip(body.results, op.results, strict=True))
        self.known = {symbol: rename(arg, outside) for symbol, arg in self.known.items()}
        return []


@cache
def _is_read_as_a_list(kind: str, place: int) -> bool:
    formal = () if kind.startswith("prim::") else arguments_of(kind)
    return place < len(formal) and formal[place].alias_info is None and "[" in str(formal[place].type)


def known_items(arg: Arg) -> tuple[Arg, ...] | None:
    """The items of a list that is only read, or of a plain tuple built in view."""
    if type(arg) is tuple:
        return arg
    if isinstance(arg, Value) and arg.op and arg.op.kind == "prim::TupleConstruct":
        return tuple(arg.op.args["items"])
    return None


def useful_name(name: str) -> str | None:
    """None for what TorchScript made up, and for `input`, which a trace picks up inside torch's own functions."""
    return None if re.fullmatch(r"_?\d+|argument_\d+|input\d*|tensor\d*|self\d*", name) else name
