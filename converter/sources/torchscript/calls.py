"""Follow the calls between graphs, and make one `Method` for each graph and instance."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from unjit.converter.sources.torchscript import library
from unjit.converter.sources.torchscript.definitions import Definitions
from unjit.converter.sources.torchscript.graphs import GraphReader, ObstacleError, known_items, useful_name
from unjit.converter.sources.torchscript.reading.graph import Node
from unjit.converter.sources.torchscript.reading.origin import is_scripted
from unjit.converter.sources.torchscript.reading.types import ScriptType
from unjit.converter.sources.torchscript.reading.unit import Argument, Function, is_library, unmangled
from unjit.converter.sources.torchscript.tree import (
    Placed,
    are_twins,
    attribute_within,
    place_within,
    walk,
)
from unjit.passes.ir import Arg, Attribute, Method, Module, Op, Value, is_literal
from unjit.passes.ir.schemas import bind
from unjit.passes.ir.types import BOOL, INT, Class, Type


class Linker:
    """What all graphs of one file share."""

    def __init__(self, root: Placed) -> None:
        self.store = root.script.store
        self.definitions = Definitions(self.store.unit)
        self.functions: dict[str, Method] = {}
        self.obstacles: list[tuple[str, Method]] = []
        self.current: Method | None = None  # that is being read
        self._methods: dict[Any, tuple[Method, list[Arg] | None]] = {}
        self._constants: dict[Any, Attribute] = {}
        self._modes: dict[Module, Attribute] = {}
        self._origins: dict[Attribute, Any] = {}  # the values of which they hold copies
        self._turns: dict[Module, int] = {}
        self._reassigned = {
            (node.inputs[0].type.qualified, node.detail)
            for placed in walk(root)
            if not placed.module.class_name.startswith("torch.")
            for name in placed.script.methods
            if name != "__setstate__"
            for node in placed.script.methods[name].graph.walk("prim::SetAttr")
        }

    def is_reassigned(self, owner: Placed, name: str) -> bool:
        return bool(self._reassigned) and (owner.script.class_name, name) in self._reassigned

    def attribute(self, owner: Placed, name: str) -> Attribute:
        if name == "training":  # every module has it, so it is none of the module's own
            return self._modes.setdefault(owner.module, Attribute(owner.module, name, False, "plain", BOOL))
        attributes = owner.module.attributes
        if name not in attributes:
            source_type = owner.script.types[name]
            value = self.definitions.stored_value(owner.script.get(name), source_type)
            attributes[name] = Attribute(owner.module, name, value, "plain", self.definitions.type_of(source_type))
            self._read_classes_in(source_type)
            self._origins[attributes[name]] = owner.script.get(name)
        return attributes[name]

    def are_one_object(self, first: Attribute, second: Attribute) -> bool:
        return self._origins[first] is self._origins[second]

    def constant(self, scope: Module, value: Any, type: Type) -> Attribute:
        if (scope, id(value)) not in self._constants:
            attribute = self._constants[scope, id(value)] = scope.add_constant("constant", value)
            attribute.type = type
        return self._constants[scope, id(value)]

    def _read_classes_in(self, source_type: ScriptType) -> None:
        if source_type.name == "Class" and not is_library(source_type.qualified):
            self.read_class(source_type)
        for item in source_type.items:
            self._read_classes_in(item)

    def read_class(self, source_type: ScriptType) -> Class:
        definition = self.definitions.type_of(source_type).definition
        assert definition
        if not definition.methods:
            declaration = self.store.unit.declaration(source_type.qualified)
            definition.methods = {name: Method(name, definition) for name in declaration.methods}
            functions = dict(zip(definition.methods.values(), declaration.methods.values(), strict=True))
            for method, function in functions.items():  # first, as they may call one another
                self._declare(method, function, function.arguments)
            for method, function in functions.items():
                self._define(method, function)
        return definition

    def _declare(self, method: Method, function: Function, arguments: Sequence[Argument]) -> list[Value]:
        method.result_types = [self.definitions.type_of(function.result)]
        for argument in arguments:
            method.add_param(self.definitions.type_of(argument.type), argument.name).name = useful_name(argument.name)
            if argument.default is not ...:
                method.defaults[argument.name] = self.store.constant(argument.default)
        return method.body.params

    def _define(self, method: Method, function: Function, args: Sequence[Arg] | None = None) -> None:
        scope = method.owner if isinstance(method.owner, Module) else None
        outer, self.current = self.current, method
        try:
            result = GraphReader(self, scope, method.body).read(
                function.graph, method.body.params if args is None else args
            )
        finally:
            self.current = outer
        if isinstance(result, Placed):
            self.obstacles.append(("a module used as a result", method))
        method.body.results = [None if isinstance(result, Placed) else result]

    def read_method(self, owner: Placed, name: str, fixed: dict[int, Arg] | None = None) -> Method:
        """`fixed` gives the arguments that are known while reading, by position. They get no parameter."""
        fixed = fixed or {}
        function = owner.script.methods[name]
        arguments = function.arguments[1:]
        is_traced = is_traced_call(owner, name)
        method = Method(owner.module.free_name("forward" if is_traced else name), owner.module)
        method.is_traced_call = is_traced
        owner.module.methods[method.name] = method
        params = iter(self._declare(method, function, [a for index, a in enumerate(arguments) if index not in fixed]))
        self._define(method, function, [owner, *(fixed.get(i) or next(params) for i in range(len(arguments)))])
        return method

    def public_method(self, owner: Placed, name: str) -> None:
        if name not in owner.module.methods:
            self._methods[self._key(owner, name, {}, False)] = self.read_method(owner, name), None

    @staticmethod
    def _key(owner: Placed, name: str, fixed: dict[int, Arg], unpacked: bool) -> Any:
        bound = tuple((index, arg.module if isinstance(arg, Placed) else arg) for index, arg in fixed.items())
        return owner.module, owner.script.class_name, name, bound, unpacked

    def call(self, reader: GraphReader, node: Node, args: list[Arg]) -> Arg:
        """Append a call, or the ops that stand for it, and return its result."""
        if node.kind == "prim::CallFunction":
            return self._call_function(reader, node, node.detail, args)
        target, *args = args
        if isinstance(target, Placed):
            return self._call_module(reader, node, self._in_turn(reader.scope, target), args)
        if type(target) is tuple:
            return self.call_indexed(reader, node, target[0], target[1], args)
        source_type = node.inputs[0].type
        if isinstance(target, Value) and target.comes_from("prim::CallPython") and node.detail == "__init__":
            return None
        if source_type.name != "Class" or is_library(source_type.qualified):
            raise ObstacleError(f"a call of {unmangled(source_type.qualified)}.{node.detail}")
        return _add_call(reader, self.read_class(source_type).methods[node.detail], [target, *args])[0]

    def _call_function(self, reader: GraphReader, node: Node, function: Function, args: list[Arg]) -> Arg:
        name = function.name
        if is_library(name) and (found := library.call_function(reader, function, unmangled(name), node, args)):
            return found[0]
        constants = function.graph.walk("prim::Constant")
        if any(isinstance(arg, Placed) for arg in args) or any(c.outputs[0].type.name == "Tensor" for c in constants):
            return reader.inline(function.graph, args)  # a function can name no module and store no tensor
        if name not in self.functions:
            method = Method(name.rpartition(".")[2], None)
            self._declare(method, function, function.arguments)
            self._define(method, function)
            if not args and not method.body.first and is_literal(method.body.results):
                return method.body.results[0]  # such as `_is_tracing()`, whose answer was fixed by scripting
            self.functions[name] = method
        return _add_call(reader, self.functions[name], args)[0]

    def _in_turn(self, scope: Module | None, target: Placed) -> Placed:
        """A module that a Sequential holds twice is called through one name only. Give each call its own."""
        if scope is None or target.module.parent is not scope or not scope.class_name.endswith("container.Sequential"):
            return target
        turn = self._turns.get(scope, 0)
        self._turns[scope] = turn + 1
        due = scope.children.get(str(turn))
        return (
            Placed(target.script, due) if due and due is not target.module and are_twins(due, target.module) else target
        )

    def _call_module(self, reader: GraphReader, node: Node, target: Placed, args: list[Arg]) -> Arg:
        name = node.detail
        if target.module is not reader.scope and (
            found := library.inline_layer(reader, target, name, args)
            or library.call_quantized_layer(reader, target, node, args)
            or library.call_layer(reader, target, node, args)
        ):
            return found[0]
        graph = target.script.methods[name].graph
        if name in ("__len__", "__contains__"):  # TorchScript writes these for every container
            return reader.inline(graph, [target, *args])
        # A trace passes in the shared modules and tied weights that another part of the tree used first.
        is_traced = is_traced_call(target, name)
        fixed: dict[int, Arg] = {}
        for index, arg in enumerate(args):
            if isinstance(arg, Placed):
                if (fixed.setdefault(index, place_within(arg, target.module))) is None:
                    return reader.inline(graph, [target, *args])
            elif is_traced and isinstance(arg, Attribute) and (own := attribute_within(arg, target.module)):
                fixed[index] = own
        unpacked = is_traced and all(user and user.kind == "prim::Unpack" for user, _ in node.outputs[0].uses)
        key = self._key(target, name, fixed, unpacked)
        if key not in self._methods:
            method = self.read_method(target, name, fixed)
            self._methods[key] = method, _spread_results(method) if unpacked else None
        method, spread = self._methods[key]
        if is_traced and not method.keywords and not method.body.first and method.body.results == (None,):
            target.module.methods.pop(method.name, None)  # a trace keeps nothing of a module that returns its input
            return None
        given = [arg for index, arg in enumerate(args) if index not in fixed]
        for param, arg in zip(method.body.params, given, strict=True):
            if param.name is None and isinstance(arg, Value):
                param.name = arg.name
        results = _add_call(reader, method, given)
        if spread is None:
            return results[0]
        return tuple(results[item] if isinstance(item, int) else item for item in spread)

    def call_indexed(self, reader: GraphReader, node: Node, container: Placed, index: Arg, args: list[Arg]) -> Arg:
        """A call of `container[index]`, as one branch per child."""
        is_list = getattr(index, "type", None) == INT or isinstance(index, int)
        outer, types = reader.block, reader.types(node)
        branches = []
        for position, name in enumerate(container.module.children):
            keys = (position,) if is_list else (name,)
            kind = "aten::__contains__.int_list" if is_list else "aten::__contains__.str_list"
            (chosen,) = reader.add(kind, bind(kind, keys, index), [BOOL])
            branches.append(reader.block.append(Op("prim::If", {"condition": chosen}, types)))
            if reader.block is not outer:
                reader.block.results = branches[-1].results
            reader.block = branches[-1].add_block()
            reader.block.results = [self._call_module(reader, node, container.child(name), args)]
            reader.block = branches[-1].add_block()
        error = "builtins.IndexError" if is_list else "builtins.KeyError"
        reader.add("prim::RaiseException", {"msg": f"no such module in {container.module.name}", "cls": error}, ())
        reader.block.results = reader.add("prim::Uninitialized", {}, types)
        reader.block = outer
        return branches[0].result


def is_traced_call(owner: Placed, name: str) -> bool:
    """Whether the method is one call of a submodule, as a trace records it: `forward`, `forward1` and so on."""
    numbered = re.fullmatch(r"forward(\d*)", name)
    if owner.module.parent is None or not numbered:
        return False
    is_in_line = not numbered[1] or f"forward{int(numbered[1]) - 1 or ''}" in owner.script.methods
    return is_in_line and not is_scripted(owner.script.methods[name])


def _add_call(reader: GraphReader, method: Method, args: Sequence[Arg]) -> list[Value]:
    return reader.add("prim::Call", dict(zip(method.keywords, args, strict=True)), method.result_types, callee=method)


def _spread_results(method: Method) -> list[Arg] | None:
    """Give the method one result per item of the tuple that it returns.

    Returns what stands for each item: the position of a result, or an attribute that the caller can name itself.
    """
    (result,) = method.body.results
    items = known_items(result)
    if items is None or result.type.definition or not all(isinstance(item, (Value, Attribute)) for item in items):
        return None
    values = list(dict.fromkeys(item for item in items if isinstance(item, Value)))
    method.body.results = values
    method.result_types = [value.type for value in values]
    if not result.users:
        result.op.erase()
    return [values.index(item) if isinstance(item, Value) else item for item in items]
