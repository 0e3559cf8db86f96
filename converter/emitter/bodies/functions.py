"""Functions and methods, and the classes that are no modules."""

from __future__ import annotations

import ast
from collections.abc import Container

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.inlining import inline
from unjit.converter.emitter.bodies.naming import name_variables
from unjit.converter.emitter.bodies.polish import polish
from unjit.converter.emitter.bodies.statements import draft
from unjit.converter.emitter.namespace import Namespace
from unjit.passes.ir import Method, Module, Op
from unjit.passes.ir.types import NONE, Class, Type


def write_function(
    method: Method, namespace: Namespace, effectful: set[Op], optional: Container[Module] = ()
) -> ast.stmt:
    function = draft(method, namespace, effectful, optional)
    inline(function)
    names = name_variables(function)
    body = polish(function.body, {name: v.type for name, v in function.variables.items()}, namespace.annotation)
    params = [ast.arg(name, namespace.annotation(p.type)) for name, p in zip(names, method.body.params, strict=True)]
    is_bound = (
        isinstance(method.owner, Class) and bool(params) and method.body.params[0].type.definition is method.owner
    )
    if is_bound:
        params[0].annotation = None
        for param in params[1:] if method.name == "__exit__" else ():
            param.annotation = syntax.name("object")
    elif isinstance(method.owner, Module):
        params.insert(0, ast.arg("self"))
    types = method.result_types
    result = NONE if not types else types[0] if len(types) == 1 else Type("tuple", tuple(types))
    defaults = [namespace.default(name, value) for name, value in method.defaults.items()]
    definition = syntax.function(namespace.name_of(method), params, defaults, body, namespace.annotation(result))
    if isinstance(method.owner, Class) and not is_bound:
        definition.decorator_list = [syntax.name("staticmethod")]
    return definition


def write_class(definition: Class, namespace: Namespace, effectful: set[Op]) -> ast.stmt:
    title = namespace.name_of(definition)
    if definition.kind == "enum":
        members = [
            (syntax.name(syntax.to_identifier(name)), syntax.literal(value))
            for name, value in definition.members.items()
        ]
        return syntax.class_definition(title, ["Enum"], [syntax.assign(*member) for member in members])
    if definition.kind == "namedtuple":
        fields = [
            (ast.Name(syntax.to_identifier(name)), namespace.annotation(type))
            for name, type in definition.fields.items()
        ]
        return syntax.class_definition(title, ["NamedTuple"], [ast.AnnAssign(*field, None, 1) for field in fields])
    methods = sorted(definition.methods.values(), key=lambda method: method.name != "__init__")
    return syntax.class_definition(title, [], [write_function(method, namespace, effectful) for method in methods])
