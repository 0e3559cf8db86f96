"""Translate the nodes of one TorchScript graph into ops."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from unjit.converter.sources.torchscript.canonical import canonical, rank_required
from unjit.converter.sources.torchscript.definitions import is_library, unmangled
from unjit.converter.sources.torchscript.tree import Placed
from unjit.passes.ir import Arg, Block, Module, Op, Value, leaves, rename
from unjit.passes.ir.schemas import arguments_of, decode_enum, enums_of
from unjit.passes.ir.types import ANY, BOOL, DEVICE, INT, Member, Type

if TYPE_CHECKING:
    from unjit.converter.sources.torchscript.calls import Linker

_NO_LIMIT = 2**63 - 1
_PASS_THROUGH = {"prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::wait", "prim::awaitable_wait"}
_CONTEXTS = {"torch.autograd.grad_mode.no_grad": torch.no_grad}


class ObstacleError(Exception):
    """A construct that has no counterpart in the IR."""


@cache
def kind_of(schema: str) -> str | None:
    return None if schema == "(no schema)" else schema.partition("(")[0]


class GraphReader:
    """Appends to `block`. `scope` is the module whose method is being built, if it is a module's."""

    def __init__(self, linker: Linker, scope: Module | None, block: Block) -> None:
        self.linker = linker
        self.scope = scope
        self.block = block
        self.known: dict[int, Arg] = {}  # by the number of the source's value; a module is a `Placed`
        self._names: set[str] = set()

    def read(self, graph: Any, args: Sequence[Arg]) -> Arg:
        """Append the graph's ops, and return its result."""
        (result,) = self.read_block(graph, args, self.block)
        return result

    def inline(self, graph: Any, args: Sequence[Arg]) -> Arg:
        return type(self)(self.linker, self.scope, self.block).read(graph, args)

    def read_block(self, source: Any, args: Sequence[Arg], block: Block) -> list[Arg]:
        self.bind(source.inputs(), args)
        self._read_nodes(iter(source.nodes()), block)
        return [self.known[value.unique()] for value in source.outputs()]

    def _read_nodes(self, nodes: Iterator[Any], block: Block) -> None:
        outer, self.block = self.block, block
        for node in nodes:
            kind = node.kind()
            if kind == "prim::Exit":
                break
            args = [self.known[value.unique()] for value in node.inputs()]
            try:
                results = self._with(node, args, nodes) if kind == "prim::Enter" else self.translate(kind, node, args)
            except (ObstacleError, NotImplementedError) as obstacle:
                results = self.refuse(node, str(obstacle))
            self.bind(node.outputs(), results)
        self.block = outer

    def refuse(self, node: Any, construct: str) -> list[Arg]:
        """Note the obstacle and read on, so that the user hears of all at once."""
        assert self.linker.current
        self.linker.obstacles.append((construct, self.linker.current))
        return list(self.add("prim::Uninitialized", {}, self.types(node)))

    def bind(self, values: Any, args: Sequence[Arg]) -> None:
        for value, arg in zip(values, args, strict=True):
            self.known[value.unique()] = arg
            hint = self.hint(value)
            if isinstance(arg, Value) and arg.name is None:
                arg.name = hint

    def hint(self, value: Any) -> str | None:
        """The author's name for a value. Saving appends a counter to a name that is assigned again."""
        name = _stem(value)
        if name.isdigit():
            return None
        self._names.add(name)
        stems = (name[:length] for length in range(len(name.rstrip("0123456789")), len(name)))
        return useful_name(next((stem for stem in stems if stem in self._names), name))

    def types(self, node: Any) -> list[Type]:
        return [self.linker.definitions.type_of(value.type()) for value in node.outputs()]

    def add(self, kind: str, args: dict[str, Arg], types: Sequence[Type], **more: Any) -> list[Value]:
        if any(isinstance(leaf, Placed) for leaf in leaves(tuple(args.values()))):
            raise ObstacleError(f"a module used as a value ({kind})")
        return self.block.append(Op(kind, args, types, **more)).results

    def translate(self, kind: str, node: Any, args: list[Arg]) -> Sequence[Arg]:
        """Return what stands for each output of the node."""
        match kind:
            case "prim::Constant":
                return [self._constant(node)]
            case "prim::GetAttr" if isinstance(args[0], Placed):
                return [self.attribute(args[0], node)]
            case "prim::SetAttr" if isinstance(args[0], Placed):
                attribute = self.linker.attribute(args[0], node.s("name"), node.inputsAt(1).type())
                return self.add(kind, {"attribute": attribute, "value": args[1]}, ())
            case "prim::GetAttr":
                return self.add("prim::GetField", {"self": args[0], "name": node.s("name")}, self.types(node))
            case "prim::SetAttr":
                return self.add("prim::SetField", {"self": args[0], "name": node.s("name"), "value": args[1]}, ())
            case "prim::CallMethod" | "prim::CallFunction":
                return self.call(node, args)
            case "prim::fork" | "prim::awaitable":
                return [self.inline(node.g("Subgraph"), args)]
            case "prim::If":
                return self.branch(node, args[0])
            case "prim::Loop":
                return self._loop(node, args)
            case "prim::ListConstruct" if all(map(self.only_reads, node.output().uses())):
                return [tuple(args)]
            case "prim::ListConstruct" | "prim::TupleConstruct":
                return self.add(kind, {"items": tuple(args)}, self.types(node))
            case "prim::DictConstruct":
                return self.add(kind, {"keys": tuple(args[::2]), "values": tuple(args[1::2])}, self.types(node))
            case "prim::TupleUnpack" | "prim::ListUnpack":
                items = known_items(args[0])
                if items is not None and len(items) == node.outputsSize():
                    return items
                return self.add("prim::Unpack", {"self": args[0]}, self.types(node))
            case "prim::isinstance":
                types = tuple(map(self.linker.definitions.type_of, node.tys("types")))
                return self.add("prim::IsInstance", {"self": args[0], "types": types}, [BOOL])
            case "prim::tolist":
                return self.add("prim::ToList", {"self": args[0]}, self.types(node))
            case "prim::CreateObject" if is_library(name := node.output().type().qualified_name()):
                if unmangled(name) not in _CONTEXTS:
                    raise ObstacleError(f"an object of class {unmangled(name)}")
                return self.add("prim::CallPython", {}, [ANY], callee=_CONTEXTS[unmangled(name)])
            case "prim::CreateObject":
                self.linker.read_class(node.output().type())
                return self.add(kind, {}, self.types(node))
            case "prim::Uninitialized":
                return self.add(kind, {}, self.types(node))
            case "prim::ModuleContainerIndex":
                return [(args[0], args[1])]  # only ever called: see `Linker.call_indexed`
            case _ if kind in _PASS_THROUGH:
                return args
        return self.operator(node, args)

    def operator(self, node: Any, args: list[Arg]) -> Sequence[Arg]:
        schema = node.schema()
        kind = kind_of(schema)
        if kind is None:
            raise ObstacleError(node.kind())
        formal = arguments_of(kind)
        named = {a.name: decode_enum(enum, arg) for a, enum, arg in zip(formal, enums_of(kind), args, strict=False)}
        if "...)" in schema.partition(" -> ")[0]:
            named["rest"] = tuple(args[len(formal) :])
        results = self.add(*canonical(kind, named), self.types(node))
        if results and (rank := rank_required(kind, named)):
            results[0].rank = rank
        return results

    def call(self, node: Any, args: list[Arg]) -> Sequence[Arg]:
        return [self.linker.call(self, node, args)]

    def only_reads(self, use: Any) -> bool:
        """Whether this use of a list neither changes it nor keeps it."""
        user = use.user
        if user.kind() == "prim::CallFunction":
            return is_library(user.inputsAt(0).type().annotation_str)
        kind = kind_of(user.schema())
        formal = arguments_of(kind) if kind and not kind.startswith("prim::") else ()
        return (
            use.offset < len(formal) and formal[use.offset].alias_info is None and "[" in str(formal[use.offset].type)
        )

    def attribute(self, owner: Placed, node: Any) -> Arg:
        name = node.s("name")
        if name in owner.module.children:
            return owner.child(name)
        attribute = self.linker.attribute(owner, name, node.output().type())
        if name == "training" or self.linker.is_reassigned(owner, name):
            return self.add("prim::GetAttr", {"attribute": attribute}, [attribute.type])[0]
        return attribute

    def _constant(self, node: Any) -> Arg:
        value = node.output()
        source_type = value.type()
        if source_type.kind() == "FunctionType":
            return source_type.annotation_str
        type = self.linker.definitions.type_of(source_type)
        if type.name == "enum" and type.definition:
            member = re.search(r"\[value=[^\]]*?(\w+)>?\]", str(node))
            assert member
            return Member(type.definition, member[1])
        if type == DEVICE and all(use.user.kind() in ("aten::eq", "aten::ne") for use in value.uses()):
            return value.toIValue()  # a question about the device, not a move to it
        if type.name == "list" and all(map(self.only_reads, value.uses())):
            return tuple(self.literal(item, type.items[0]) for item in value.toIValue())
        return self.literal(value.toIValue(), type)

    def literal(self, value: Any, type: Type) -> Arg:
        """An argument that stands for a value known while reading."""
        if isinstance(value, (torch.Tensor, torch.ScriptObject)):
            if self.scope is None:
                raise ObstacleError("a tensor constant outside a module")
            return self.linker.constant(self.scope, value, type)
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

    def branch(self, node: Any, condition: Arg) -> Sequence[Arg]:
        if isinstance(condition, bool):
            return self.read_block(list(node.blocks())[not condition], (), self.block)
        op = self.block.append(Op("prim::If", {"condition": condition}, self.types(node)))
        for source in node.blocks():
            self._fill(op.add_block(), source)
        return op.results

    def _loop(self, node: Any, args: list[Arg]) -> Sequence[Arg]:
        trips, condition, *carried = args
        named = {"trips": None if trips == _NO_LIMIT else trips, "condition": condition, "carried": tuple(carried)}
        op = self.block.append(Op("prim::Loop", named, self.types(node)))
        body = op.add_block()
        for type in (INT, *self.types(node)):
            body.add_param(type)
        self._fill(body, next(node.blocks()))
        return op.results

    def _fill(self, block: Block, source: Any) -> None:
        results = self.read_block(source, block.params, block)
        if any(isinstance(result, Placed) for result in results):
            raise ObstacleError("a module chosen at run time")
        block.results = results

    def _with(self, node: Any, args: list[Arg], nodes: Iterator[Any]) -> Sequence[Arg]:
        """The nodes up to the matching exit become a block, which passes on all that it defines."""
        op = self.block.append(Op("prim::With", {"context": args[0]}, ()))
        body = op.add_block()
        self.bind(node.outputs(), [body.add_param(self.types(node)[0])])
        self._read_nodes(nodes, body)
        body.results = [*body.params, *(result for inner in body.ops for result in inner.results)]
        op.results = [Value(op, inner.type, inner.name) for inner in body.results]
        outside = dict(zip(body.results, op.results, strict=True))
        self.known = {number: rename(arg, outside) for number, arg in self.known.items()}
        return op.results[:1]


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


def _stem(value: Any) -> str:
    return str(value.debugName()).partition(".")[0]
