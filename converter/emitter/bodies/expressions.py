"""The Python expression for a value, a module, or the result of an op."""

from __future__ import annotations

import ast
from collections.abc import Container
from functools import partial
from typing import Any

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.conversions import converted
from unjit.converter.emitter.bodies.draft import Draft, Variable
from unjit.converter.emitter.bodies.hints import name_by_use, noun_for
from unjit.converter.emitter.bodies.instance_tests import instance_test
from unjit.converter.emitter.namespace import Namespace
from unjit.converter.emitter.spelling.indexing import Index, tensor_index
from unjit.converter.emitter.spelling.spell import is_builtin, is_default, keywords_for, spell
from unjit.passes.analysis.fingerprint import called_module, path_between
from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Value
from unjit.passes.ir.types import ANY, Class, Type
from unjit.passes.pythonic import floats

_READ_ANY_SEQUENCE = ("prim::Unpack", "prim::CallPython", "aten::__getitem__.t", "aten::len.t", "aten::list.t")


def member(owner: ast.expr, top: Module, module: Module) -> ast.expr:
    """`module`, reached from the expression for `top`."""
    for step in path_between(top, module):
        if top.class_name.endswith("container.ModuleDict"):
            owner = syntax.subscript(owner, syntax.literal(str(step)))
        elif isinstance(step, int):
            owner = syntax.subscript(owner, syntax.literal(step))
        else:
            owner = syntax.attribute(owner, step)
        top = top.children[str(step)]
    return owner


def stored(owner: ast.expr, attribute: Attribute) -> ast.expr:
    if attribute.owner.class_name.endswith("container.ParameterList") and attribute.name.isdigit():
        return syntax.subscript(owner, syntax.literal(int(attribute.name)))
    return syntax.attribute(owner, attribute.name)


class Expressions:
    """The expressions of one method. `optional` are the children that some instances of its class lack."""

    def __init__(self, method: Method, namespace: Namespace, optional: Container[Module]) -> None:
        self.method = method
        self.namespace = namespace
        self.optional = optional
        self.draft = Draft()
        self.ids: dict[Value, str] = {}
        self.same_object: dict[Value, Arg] = {}  # the result of an op in place is what it wrote to
        self.loop_modules: dict[Module, str] = {}
        self.indexes: dict[Op, Index] = {}

    def new_variable(self, type: Type, name: str | None = None, noun: str | None = None) -> str:
        identifier = f"%{len(self.draft.variables)}"
        self.draft.variables[identifier] = Variable(type, name, noun)
        return identifier

    def variable(self, value: Value) -> ast.Name:
        if value not in self.ids:
            self.ids[value] = self.new_variable(value.type, value.name, name_by_use(value) or noun_for(value))
        return ast.Name(self.ids[value])

    def module(self, module: Module) -> ast.expr:
        top = module
        while top is not self.method.owner and top not in self.loop_modules and top.parent:
            top = top.parent
        return member(ast.Name(self.loop_modules.get(top, "self")), top, module)

    def express(self, arg: Arg) -> ast.expr:
        if isinstance(arg, Value) and arg in self.same_object:
            return self.express(self.same_object[arg])
        if isinstance(arg, Value):
            return syntax.literal(None) if arg.comes_from("prim::Uninitialized") else self.variable(arg)
        if isinstance(arg, Attribute):
            return stored(self.module(arg.owner), arg)
        if isinstance(arg, Module):
            return self.module(arg)
        return syntax.list_of(map(self.express, arg)) if type(arg) is tuple else self.namespace.value(arg)

    def express_tuples(self, arg: Arg) -> ast.expr:
        return syntax.tuple_of(map(self.express_tuples, arg)) if type(arg) is tuple else self.express(arg)

    def expression(self, op: Op) -> ast.expr | ast.stmt:
        args, express = op.args, self.express
        match op.kind:
            case "prim::Call" | "prim::CallLayer":
                return self.call(op)
            case "prim::CallPython":
                positional, keywords = keywords_for(op.callee, dict(args))
                named = {name: self.express_tuples(arg) for name, arg in keywords.items()}
                return syntax.call(self.namespace.function(op.callee), *map(self.express_tuples, positional), **named)
            case "prim::GetAttr":
                return express(args["attribute"])
            case "prim::GetField":
                return syntax.attribute(express(args["self"]), args["name"])
            case "prim::CreateObject":
                return syntax.call("object.__new__", self.namespace.annotation(op.result.type))
            case "prim::ListConstruct":
                return express(args["items"])
            case "prim::TupleConstruct" if op.result.type.definition:
                return syntax.call(self.namespace.annotation(op.result.type), *map(express, args["items"]))
            case "prim::TupleConstruct":
                return syntax.tuple_of(map(express, args["items"]))
            case "prim::DictConstruct":
                return ast.Dict([express(key) for key in args["keys"]], [express(value) for value in args["values"]])
            case "prim::TupleIndex" if (definition := args["tup"].type.definition) and isinstance(args["i"], int):
                return syntax.attribute(express(args["tup"]), list(definition.fields)[args["i"]])
            case "prim::IsInstance":
                declared = getattr(args["self"], "type", ANY)
                return instance_test(partial(express, args["self"]), declared, args["types"], self.namespace)
            case "python::divide":
                return ast.BinOp(express(args["number"]), ast.Div(), express(args["tensor"]))
            case floats.CONVERT:
                return converted(partial(express, args["value"]), op.result.type, self.namespace)
            case "prim::ToList":
                return syntax.call(syntax.attribute(express(args["self"]), "tolist"))
            case "aten::index.Tensor" | "aten::index.Tensor_hacked_twin" if type(args["indices"]) is tuple:
                return syntax.subscript(express(args["self"]), tensor_index(args["indices"], express))
        if op in self.indexes:
            return self.indexes[op].express(express)
        python = spell(op, express)
        # Where TorchScript gives a list, Python may give a tuple or a `torch.Size`.
        if isinstance(python, ast.expr) and not is_builtin(op) and len(op.results) == 1 and _needs_list(op.result):
            return syntax.call("list", python)
        return python

    def call(self, op: Op) -> ast.expr:
        args = dict(op.args)
        if op.kind == "prim::CallLayer":
            assert op.layer and op.layer.recipe
            layer: Any = op.layer.recipe[0]
            is_inlined = all(name.startswith("_") for name in args)
            positional, keywords = (list(args.values()), {}) if is_inlined else keywords_for(layer.forward, args)
            node = syntax.call(self.module(op.layer), *map(self.express_tuples, positional))
        else:
            function = self.callee(op, args)
            defaults = op.callee.defaults
            keywords = {
                name: arg for name, arg in args.items() if name in defaults and not _is_given(arg, defaults[name])
            }
            node = syntax.call(function, *(self.express(arg) for name, arg in args.items() if name not in defaults))
        node.keywords = [ast.keyword(syntax.to_identifier(name), self.express(arg)) for name, arg in keywords.items()]
        if (module := called_module(op)) and module in self.optional:
            is_absent = ast.Compare(self.module(module), [ast.Is()], [syntax.literal(None)])
            return ast.IfExp(is_absent, self.express(op.operands[0]), node)
        return node

    def callee(self, op: Op, args: dict[str, Arg]) -> ast.expr:
        """Takes a class's `self` out of the arguments."""
        owner, name = op.callee.owner, self.namespace.name_of(op.callee)
        if isinstance(owner, Module):
            is_plain = name == "forward" and owner is not self.method.owner
            return self.module(owner) if is_plain else syntax.attribute(self.module(owner), name)
        if not isinstance(owner, Class):
            return syntax.name(name)
        if not op.callee.body.params or op.callee.body.params[0].type.definition is not owner:
            return syntax.attribute(syntax.name(self.namespace.name_of(owner)), name)
        instance = args.pop(op.callee.keywords[0])
        if constructor_call(instance) is op:
            return syntax.name(self.namespace.name_of(owner))
        return self.express(instance) if name == "__call__" else syntax.attribute(self.express(instance), name)


def _is_given(arg: Arg, default: object) -> bool:
    return is_default(arg, default) and (type(arg) is type(default) or type(arg) is tuple)


def constructor_call(instance: Arg) -> Op | None:
    """The call of `__init__` that follows the creation of an object."""
    if not (isinstance(instance, Value) and instance.comes_from("prim::CreateObject")):
        return None
    calls = (user for user in instance.users if isinstance(user, Op) and user.kind == "prim::Call")
    return next((call for call in calls if call.callee.name == "__init__" and call.operands[0] is instance), None)


def _needs_list(value: Value) -> bool:
    def takes_any_sequence(user: Op | Block) -> bool:
        if not isinstance(user, Op):
            return False
        if user.kind == "aten::slice.t":
            return not _needs_list(user.result)
        if user.kind == "prim::Loop":
            return value not in user.args["carried"]
        if user.kind in _READ_ANY_SEQUENCE:
            return True
        return user.kind.startswith("aten::") and not is_builtin(user)

    return value.type.name == "list" and not all(map(takes_any_sequence, value.users))
