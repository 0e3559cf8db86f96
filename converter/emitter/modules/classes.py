"""The Python class for each group of instances, and the expression that builds each module."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.functions import write_function
from unjit.converter.emitter.modules.construction import (
    NOTHING,
    Argument,
    Build,
    Const,
    Container,
    Node,
    Parameter,
    Unifier,
    contents,
    express,
)
from unjit.converter.emitter.modules.grouping import Group, base_class, container_class, map_numbers
from unjit.converter.emitter.namespace import Namespace
from unjit.converter.emitter.weights.codec import Weights
from unjit.passes.analysis.fingerprint import is_numbered
from unjit.passes.ir import Arg, Attribute, Block, Module, Op
from unjit.passes.ir.types import FLOAT, INT, TENSOR, list_of

_PACKAGES = {
    "torch.ao.nn.intrinsic.quantized": "nniq",
    "torch.ao.nn.quantized.dynamic": "nnqd",
    "torch.ao.nn.quantized": "nnq",
    "torch.nn": "nn",
}
_SETTING_NAMES = {
    "mul": "scale",
    "div": "divisor",
    "floordiv": "divisor",
    "add": "offset",
    "sub": "offset",
    "pow": "exponent",
}
_AXES = {
    ("weight", 1): ["features"],
    ("weight", 2): ["rows", "columns"],
    ("weight", 3): ["out_channels", "in_channels"],
}
_MODULE_MEMBERS = frozenset(dir(torch.nn.Sequential)) | {"training"}
_signature = cache(inspect.signature)


class Classes:
    def __init__(self, namespace: Namespace, weights: Weights, effectful: set[Op]) -> None:
        self.namespace = namespace
        self.weights = weights
        self.effectful = effectful
        self._built: dict[Module, Node] = {}

    def builder(self, module: Module | None) -> Node:
        if module is None:
            return NOTHING
        if module.recipe:
            return _layer(module)
        if function := container_class(module):
            return self.container(module, function)
        return self._built[module]

    def container(self, module: Module, function: str) -> Container:
        if function == "nn.ParameterList":
            return Container.of(function, [self.initial(attribute) for attribute in module.attributes.values()])
        keys = list(module.children) if function == "nn.ModuleDict" or not is_numbered(module) else []
        return Container.of(function, [self.builder(child) for child in module.children.values()], keys)

    def initial(self, attribute: Attribute) -> Node:
        """What the attribute holds until the weights are loaded."""
        value = attribute.value
        if not self.weights.holds(attribute):
            if isinstance(value, (int, float, str, type(None))):
                return Const.of(value)
            return Const(
                ast.unparse(self.namespace.value(value)), "Tensor" if isinstance(value, torch.Tensor) else "Any"
            )
        if not isinstance(value, torch.Tensor):
            return NOTHING
        axes = [
            *_AXES.get((attribute.name, min(value.dim(), 3)), ()),
            *["kernel_size" if attribute.name == "weight" else "size"] * (value.dim() + 1),
        ]
        sizes = [Argument(axis, Const.of(size), True) for axis, size in zip(axes, value.shape or [()], strict=False)]
        dtype = Argument(
            "dtype", Const.of(torch.float32 if value.is_quantized else value.dtype), default=Const.of(torch.float32)
        )
        empty = Build("torch.empty", (*sizes, dtype), "Tensor")
        if attribute.role != "parameter":
            return empty
        learns = Argument("requires_grad", Const.of(value.requires_grad), default=Const.of(True))
        return Build("nn.Parameter", (Argument("data", empty, is_positional=True), learns), "nn.Parameter")

    def define(self, group: Group) -> ast.stmt:
        model, instances = group.instances[0], group.instances
        if model.recipe:
            return self.define_as_layer(model)
        base = base_class(model)
        title = "Model" if model.parent is None else self.namespace.reserve(model.short_class_name)
        unifier = Unifier()
        is_container = base in ("nn.Sequential", "nn.ModuleList", "nn.ModuleDict")
        items = unifier.unify_items([self.container(each, base) for each in instances]) if is_container else None
        members: list[tuple[str, str, Node]] = [
            ("child", name, unifier.unify([self.builder(each.children.get(name)) for each in instances], name))
            for name in (() if is_container else model.children)
        ]
        for name, attribute in model.attributes.items():
            column = [self.initial(each.attributes[name]) for each in instances]
            members.append((_storage(attribute, instances), name, unifier.unify(column, name)))
        settings = [] if base == "nn.Sequential" else _lift_numbers(instances, unifier)
        parameters = unifier.finish(self.namespace.taken | {"self", "_"})
        for parameter, attribute in settings:
            attribute.name = _free_member(model, attribute.name if parameter.source else parameter.name)
            model.attributes[attribute.name] = attribute
            members.append(("plain", attribute.name, parameter))
        for index, instance in enumerate(instances):
            self._built[instance] = Build(title, tuple(_arguments(parameters, index)))

        start = syntax.call(syntax.attribute(syntax.call("super"), "__init__"), *(contents(items) if items else ()))
        setup = [ast.Expr(start), *(_store(kind, name, express(node)) for kind, name, node in members)]
        setup += self.weights.ties() if model.parent is None else []
        body = [_constructor(parameters, setup)] if len(setup) > 1 or start.args else []
        if base != "nn.Sequential":
            body += [write_function(m, self.namespace, self.effectful, group.optional) for m in model.methods.values()]
        return syntax.class_definition(title, [base], body)

    def define_as_layer(self, root: Module) -> ast.stmt:
        """A model that is one standard layer."""
        layer = _layer(root)
        start = express(Build("super().__init__", layer.arguments))
        methods = [
            write_function(m, self.namespace, self.effectful) for m in root.methods.values() if m.name != "forward"
        ]
        return syntax.class_definition("Model", [layer.function], [_constructor([], [ast.Expr(start)]), *methods])


def _layer(module: Module) -> Build:
    assert module.recipe
    cls, settings = module.recipe

    def node(value: Any) -> Node:
        return _layer(value) if isinstance(value, Module) else Const.of(value)

    is_recurrent = issubclass(cls, torch.nn.RNNBase)
    formal = _signature(torch.nn.RNNBase if is_recurrent else cls).parameters
    dtypes = {a.value.dtype for m in module.walk() for a in m.attributes.values() if a.role == "parameter"}
    if len(dtypes) == 1 and dtypes != {torch.float32} and "dtype" in formal:
        settings = {**settings, "dtype": dtypes.pop()}
    arguments = []
    for name, parameter in formal.items():
        if parameter.default is not parameter.empty:
            default = NOTHING if callable(parameter.default) else Const.of(parameter.default)
            is_default = name not in settings or _is_same(settings[name], parameter.default)
            arguments.append(Argument(name, default if is_default else node(settings[name]), default=default))
        elif name in settings:
            arguments.append(Argument(name, node(settings[name]), is_positional=True))
    arguments += [Argument(name, node(value)) for name, value in settings.items() if name not in formal]
    package = next(short for full, short in _PACKAGES.items() if cls.__module__.startswith(full))
    return Build(f"{package}.{cls.__name__}", tuple(arguments))


def _is_same(value: Any, default: Any) -> bool:
    return bool(value == default) or (
        isinstance(value, tuple) and bool(value) and all(item == default for item in value)
    )


def _storage(attribute: Attribute, instances: Sequence[Module]) -> str:
    """Tensors that are no keys of the `state_dict` are buffers all the same, so that `to()` moves them."""
    if attribute.role in ("parameter", "buffer"):
        return attribute.role
    if attribute.name in dir(torch.nn.Module):  # such as `half`, which no buffer may be called
        return "plain"
    values = [each.attributes[attribute.name].value for each in instances]
    holds_tensors = TENSOR in (attribute.type, *attribute.type.items) and any(
        isinstance(v, torch.Tensor) for v in values
    )
    return "constant" if holds_tensors and attribute.type.name in ("Tensor", "Optional") else "plain"


def _store(kind: str, name: str, value: ast.expr) -> ast.stmt:
    if kind in ("buffer", "constant"):
        options = {"persistent": syntax.literal(False)} if kind == "constant" else {}
        return ast.Expr(syntax.call("self.register_buffer", syntax.literal(name), value, **options))
    if kind != "plain" and not syntax.is_identifier(name):
        register = "self.add_module" if kind == "child" else "self.register_parameter"
        return ast.Expr(syntax.call(register, syntax.literal(name), value))
    return syntax.assign_attribute(ast.Name("self"), name, value)


def _constructor(parameters: list[Parameter], body: list[ast.stmt]) -> ast.stmt:
    params = [ast.arg("self"), *(ast.arg(p.name, ast.parse(p.type, mode="eval").body) for p in parameters)]
    defaults = [express(parameter.default) for parameter in parameters if parameter.default is not None]
    return syntax.function("__init__", params, defaults, body, syntax.literal(None))


def _arguments(parameters: list[Parameter], index: int) -> list[Argument]:
    """The first sizes go by position, as do those of a standard layer."""
    arguments: list[Argument] = []
    for position, parameter in enumerate(parameters):
        is_size = parameter.type == "int" and position < 3 and parameter.name not in ("stride", "depth", "groups")
        is_positional = parameter.default is None and (is_size or len(parameters) == 1)
        is_positional &= all(argument.is_positional for argument in arguments)
        arguments.append(Argument(parameter.name, parameter.column[index], is_positional, parameter.default))
    return arguments


def _lift_numbers(instances: Sequence[Module], unifier: Unifier) -> list[tuple[Parameter, Attribute]]:
    """Replace the numbers in which the instances' methods differ by attributes of the first."""
    if len(instances) == 1:
        return []
    rows: list[list[Arg]] = []

    def collect(_holder: Op | Block, _name: str, number: Arg) -> Arg:
        rows[-1].append(number)
        return number

    for instance in instances:
        rows.append([])
        for method in instance.methods.values():
            map_numbers(method, collect)
    columns = zip(*rows, strict=True)
    settings: dict[Parameter, Attribute] = {}

    def lift(holder: Op | Block, name: str, number: Arg) -> Arg:
        column = next(columns)
        if len(set(map(repr, column))) == 1:
            return number
        if isinstance(holder, Op) and name in ("a", "b", "self", "other"):
            name = _SETTING_NAMES.get(holder.kind.partition("::")[2].partition(".")[0].rstrip("_"), "number")
        name = {"shape": "size", "values": "value", "items": "size"}.get(name, name).strip("_0123456789") or "value"
        parameter = unifier.parameter(tuple(map(Const.of, column)), name, None, any_family=True)
        type = list_of(INT) if isinstance(number, tuple) else INT if isinstance(number, int) else FLOAT
        return settings.setdefault(parameter, Attribute(instances[0], name, number, "plain", type))

    for method in instances[0].methods.values():
        map_numbers(method, lift)
    return list(settings.items())


def _free_member(module: Module, wish: str) -> str:
    return module.free_name(f"{wish}_" if wish in _MODULE_MEMBERS else wish)
