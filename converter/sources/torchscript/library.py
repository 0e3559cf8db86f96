"""Calls into torch's own layers and functions, whose code a file carries along but no reader wants to see.

Such code is first run as far as its arguments allow. If a short line of ops remains, that is
what the caller gets. Otherwise the call goes to today's layer or function of the same name.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from unjit.converter.sources.torchscript.graphs import GraphReader, ObstacleError, known_items
from unjit.converter.sources.torchscript.quantized import become_quantized_layer, is_quantized_layer
from unjit.converter.sources.torchscript.reading.graph import Graph, Node
from unjit.converter.sources.torchscript.reading.origin import is_scripted
from unjit.converter.sources.torchscript.reading.unit import Function
from unjit.converter.sources.torchscript.recipes import recipe_of, runs_as_today
from unjit.converter.sources.torchscript.tree import Placed, attribute_within
from unjit.passes.analysis.standard_layers import Recipe, describe, layer_class
from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Value, is_literal, map_leaves
from unjit.passes.ir.schemas import kernel_of, schema_of
from unjit.passes.ir.types import NONE, TENSOR

if TYPE_CHECKING:
    from unjit.converter.sources.torchscript.calls import Linker

_FOLDED = {
    f"aten::{name}"
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "neg", "floordiv", "remainder", "Float",
                 "Int", "Bool", "__not__", "__and__", "__or__", "__contains__")
}  # fmt: skip
_NAMESPACES = {"torch.nn.functional": F, "torch.functional": torch, "torch.nn.utils.rnn": torch.nn.utils.rnn}
_RANK_CHECKED = {"BatchNorm2d": 4, "BatchNorm3d": 5}  # by a check that is left out, and that a trace never had
_MOST_OPS = 2  # a function that runs more reads better by its name


class _NotStraightError(Exception):
    """Control flow remains."""


class _Specialiser(GraphReader):
    """Inlines calls and decides branches while it reads."""

    def refuse(self, node: Node, construct: str) -> list[Arg]:
        raise _NotStraightError

    def hint(self, name: str) -> str | None:
        return None  # the names here are torch's, not the author's

    def only_reads(self, use: tuple[Node | None, int]) -> bool:
        return True  # `translate` gives up at a write

    def call(self, node: Node, args: list[Arg]) -> Sequence[Arg]:
        if node.kind == "prim::CallFunction":
            return [self.inline(node.detail.graph, args)]
        if not isinstance(args[0], Placed):
            raise _NotStraightError
        return [self.inline(args[0].script.methods[node.detail].graph, args)]

    def branch(self, node: Node, condition: Arg) -> Sequence[Arg]:
        if not isinstance(condition, bool):
            raise _NotStraightError
        return super().branch(node, condition)

    def translate(self, kind: str, node: Node, args: list[Arg]) -> Sequence[Arg]:
        items = known_items(args[0]) if args else None
        if kind in ("aten::__is__", "aten::__isnot__") and args[1] is None and _is_settled(args[0]):
            return [(args[0] is None or getattr(args[0], "type", None) == NONE) == (kind == "aten::__is__")]
        if kind == "aten::len" and items is not None:
            return [len(items)]
        if kind in ("aten::__getitem__", "prim::TupleIndex") and items is not None and isinstance(args[1], int):
            return [items[args[1]]]
        if kind in _FOLDED and all(map(is_literal, args)):
            return [kernel_of(node.overload or kind)(*args)]
        if kind == "aten::warn":
            return []
        if kind in ("prim::Loop", "prim::RaiseException", "prim::SetAttr") or (type(items) is tuple and _writes(node)):
            raise _NotStraightError
        return super().translate(kind, node, args)


class _LayerSpecialiser(_Specialiser):
    """Also takes the layer's settings as given, and leaves out its checks, which the printed layer makes again."""

    def attribute(self, owner: Placed, node: Node) -> Arg:
        name = node.detail
        if name == "training":
            return False
        if self.linker.is_reassigned(owner, name):
            raise _NotStraightError
        if name in owner.module.attributes or name in owner.module.children:
            return super().attribute(owner, node)
        value = owner.script.get(name)
        if isinstance(value, torch.Tensor):
            raise _NotStraightError
        if isinstance(value, torch.ScriptObject):
            return value
        if isinstance(value, list) and any(isinstance(item, torch.Tensor) for item in value):
            return tuple(_parameter_that_is(item, owner.module) for item in value)  # an early LSTM's `_flat_weights`
        return tuple(value) if isinstance(value, list) else self.literal(value, *self.types(node))

    def branch(self, node: Node, condition: Arg) -> Sequence[Arg]:
        if not isinstance(condition, bool):
            raises = [any(inner.kind == "prim::RaiseException" for inner in b.nodes) for b in node.blocks]
            if raises[0] != raises[1]:
                condition = raises[1]
            elif not node.outputs and not any(_writes(inner) for block in node.blocks for inner in block.walk()):
                return []
        return super().branch(node, condition)


def _parameter_that_is(tensor: Any, module: Module) -> Attribute:
    for attribute in module.attributes.values() if isinstance(tensor, torch.Tensor) else ():
        if attribute.role == "parameter" and attribute.value.is_set_to(tensor):
            return attribute
    raise _NotStraightError


def _is_settled(arg: Arg) -> bool:
    """Whether it is known to be None, or known not to be."""
    return not isinstance(arg, (Value, Attribute)) or arg.type.name not in ("Optional", "Union", "Any")


def _writes(node: Node) -> bool:
    schema = schema_of(node.overload or "prim::none")
    return node.kind in ("prim::SetAttr", "prim::CallMethod") or bool(schema and schema.is_mutable)


def _straight_line(reader: GraphReader, how: type[_Specialiser], graph: Graph, args: list[Arg]) -> Block | None:
    block = Block(Method("", None))
    try:
        block.results = [how(reader.linker, reader.scope, block).read(graph, args)]
    except (_NotStraightError, ObstacleError):
        block.clear()
        return None
    for op in reversed(block.ops):  # what only the decided branches and the checks needed
        may_compute = op.kind != "prim::Uninitialized" and any(result.type == TENSOR for result in op.results)
        if not may_compute and not any(result.users for result in op.results):
            op.erase()
    return block


def _splice(block: Block, reader: GraphReader, layer: Module | None = None) -> tuple[Arg]:
    (result,) = block.results
    block.results = ()
    for op in block.ops:
        reader.block.append(op.detach())
        op.layer = layer
    return (result,)


def inline_layer(reader: GraphReader, layer: Placed, name: str, args: list[Arg]) -> tuple[Arg] | None:
    """Put the layer's ops in the caller, if one of them is the op by which the emitter knows the layer."""
    module = layer.module
    if layer_class(module) is None or module.children or not name.startswith("forward"):
        return None

    def own(arg: Arg) -> Arg:  # a tied weight arrives as an argument
        return (attribute_within(arg, module) if isinstance(arg, Attribute) else None) or arg

    graph = layer.script.methods[name].graph
    block = _straight_line(reader, _LayerSpecialiser, graph, [layer, *(map_leaves(arg, own) for arg in args)])
    if block is None:
        return None
    for op in block.ops:
        op.layer = module
    if sum(describe(op) is not None for op in block.ops) != 1 and (block.ops or module.attributes):
        block.clear()
        return None
    if module.short_class_name in _RANK_CHECKED and is_scripted(layer.script.methods[name]):
        for op in block.walk("aten::batch_norm"):
            op.result.rank = _RANK_CHECKED[module.short_class_name]
    return _splice(block, reader, module)


def call_quantized_layer(reader: GraphReader, layer: Placed, node: Node, args: list[Arg]) -> tuple[Arg] | None:
    module, name = layer.module, node.detail
    if not is_quantized_layer(module) or not name.startswith("forward") or len(args) != 1 or module.methods:
        return None
    if module.recipe is None:
        block = _straight_line(reader, _LayerSpecialiser, layer.script.methods[name].graph, [layer, *args])
        if block is None:
            return None
        ops = [op for op in block.ops if op.kind != "prim::dtype"]
        if ops and ops[-1].kind == "aten::to.dtype" and "dynamic" in ops[0].kind:
            ops.pop()  # to the input's dtype, as the layer does itself
        is_known = len(ops) == 1 and become_quantized_layer(module, ops[0])
        block.clear()
        if not is_known:
            return None
    return (reader.add("prim::CallLayer", {"_0": args[0]}, reader.types(node), layer=module)[0],)


def call_layer(reader: GraphReader, layer: Placed, node: Node, args: list[Arg]) -> tuple[Arg] | None:
    """Call today's layer, built from the constants that a scripted one keeps."""
    name = node.detail
    if name.partition("__")[0] != "forward":
        return None
    recipe = layer.module.recipe or recipe_of(layer)
    if recipe is None or (keywords := _keywords(layer, name, recipe)) is None:
        return None
    layer.module.recipe = recipe
    named = dict(zip(keywords, args, strict=True))
    return (reader.add("prim::CallLayer", named, reader.types(node), layer=layer.module)[0],)


def read_root_layer(linker: Linker, root: Placed) -> bool:
    """If the whole model is one scripted layer, give it methods that only call that layer."""
    names = [name for name in root.script.methods if name.partition("__")[0] == "forward"]
    recipe = recipe_of(root) if names else None
    if recipe is None or not all(_keywords(root, name, recipe) for name in names):
        return False
    root.module.recipe = recipe
    for name in names:
        method = root.module.methods[name] = Method(name, root.module)
        function = root.script.methods[name]
        params = linker._declare(method, function, function.arguments[1:])
        args = dict(zip(method.keywords, params, strict=True))
        method.body.results = method.body.append(
            Op("prim::CallLayer", args, method.result_types, layer=root.module)
        ).results
    return True


def _keywords(layer: Placed, method: str, recipe: Recipe) -> list[str] | None:
    """The method's parameters, if today's `forward` begins with the same."""
    keywords = [argument.name for argument in layer.script.methods[method].arguments[1:]]
    todays = list(inspect.signature(recipe[0].forward).parameters)  # type: ignore[attr-defined]
    return keywords if keywords == todays[1 : len(keywords) + 1] else None


def call_function(reader: GraphReader, function: Function, name: str, node: Node, args: list[Arg]) -> tuple[Arg] | None:
    """`name` is unmangled: `torch.nn.functional.interpolate`."""
    block = _straight_line(reader, _Specialiser, function.graph, args)
    named = dict(zip((argument.name for argument in function.arguments), args, strict=True))
    today = _todays_function(name, named)
    is_short = block is not None and len(block.ops) <= _MOST_OPS
    if is_short or today is None or not runs_as_today(name, function.graph, named):
        return _splice(block, reader) if block else None
    if block:
        block.clear()
    return (reader.add("prim::CallPython", named, reader.types(node), callee=today)[0],)


def _todays_function(name: str, args: dict[str, Arg]) -> Any:
    package, _, short = name.rpartition(".")
    today = getattr(_NAMESPACES.get(package), short, None)
    is_public = inspect.isfunction(today) and not short.startswith("_")
    return today if is_public and set(args) <= set(inspect.signature(today).parameters) else None  # type: ignore[arg-type]
