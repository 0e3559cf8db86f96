"""Expressions that build modules and attributes, and the one expression that stands for several.

instances:  nn.Conv2d(64, 256, 1)   nn.Conv2d(128, 512, 1, stride=2)
together:   nn.Conv2d(channels, 4 * channels, 1, stride=stride)
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

from unjit.converter.emitter import syntax


@dataclass(frozen=True)
class Const:
    """A value that needs no building."""

    code: str
    type: str = field(default="Any", compare=False)

    @classmethod
    def of(cls, value: Any) -> Const:
        kind = "tuple[int, ...]" if isinstance(value, tuple) else "None" if value is None else type(value).__name__
        return cls(
            repr(value) if type(value) in (bool, int) else ast.unparse(syntax.literal(value)),
            kind if type(value).__module__ == "builtins" else f"torch.{kind}",
        )

    @property
    def number(self) -> int | None:
        return int(self.code) if self.type == "int" else None


@dataclass(frozen=True)
class Argument:
    name: str
    value: Node
    is_positional: bool = False
    default: Node | None = None


@dataclass(frozen=True)
class Build:
    function: str
    arguments: tuple[Argument, ...] = ()
    type: str = "nn.Module"


@dataclass(frozen=True)
class Container:
    """A standard container. `runs` are its items, each with its repeats. `keys` name them, unless numbers do."""

    function: str
    runs: tuple[tuple[Node, Node], ...]
    keys: tuple[str, ...] = ()
    type: str = "nn.Module"

    @classmethod
    def of(cls, function: str, items: Sequence[Node], keys: Sequence[str] = ()) -> Container:
        return cls(function, tuple((item, ONCE) for item in items), tuple(keys))

    def compressed(self) -> Container:
        if self.keys:
            return self
        runs: list[tuple[Node, Node]] = []
        for (item, count), group in groupby(self.runs):
            repeats = len(list(group))
            runs += [(item, Const.of(repeats))] if count == ONCE and _can_repeat(item) else [(item, count)] * repeats
        return Container(self.function, tuple(runs))


@dataclass(eq=False)
class Parameter:
    """What differs between the instances of a class: one value for each."""

    name: str
    column: tuple[Node, ...]
    default: Node | None
    source: tuple[Parameter, int] | None = None  # it is this multiple of another; 0 stands for half

    @property
    def type(self) -> str:
        types = sorted({node.type for node in self.column}, key=lambda name: (name == "None", name))
        return " | ".join(name for name in types if name != "int" or "float" not in types)


Node: TypeAlias = Const | Build | Container | Parameter
ONCE = Const.of(1)
NOTHING = Const.of(None)

_PLAINER = {"num_features": "channels", "num_channels": "channels", "normalized_shape": "dim", "embedding_dim": "dim"}
# Settings that are not sizes. If one equals a size, that is chance, so they never share a parameter with a size.
_FAMILIES = {"padding": "padding", "dilation": "padding"} | {
    name: name
    for name in ("stride", "kernel_size", "output_padding", "eps", "momentum", "p", "bias", "inplace", "depth")
}


def _can_repeat(node: Node) -> bool:
    """Whether evaluating the node again builds new modules, instead of sharing one that was passed in."""
    match node:
        case Parameter():
            return all(isinstance(item, Const) for item in node.column)
        case Build():
            return all(_can_repeat(argument.value) for argument in node.arguments)
        case Container():
            return all(_can_repeat(item) for item, _ in node.runs)
    return True


class Unifier:
    """Finds the parameters of one class."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self._shared: dict[Hashable, Parameter] = {}

    def unify(self, column: Sequence[Node], name: str, default: Node | None = None) -> Node:
        first = column[0]
        if all(node == first for node in column):
            return first
        builds = [node for node in column if isinstance(node, Build)]
        if len(builds) == len(column) and len({(b.function, *(a.name for a in b.arguments)) for b in builds}) == 1:
            arguments = tuple(
                Argument(
                    a.name,
                    self.unify([b.arguments[i].value for b in builds], a.name, a.default),
                    a.is_positional,
                    a.default,
                )
                for i, a in enumerate(builds[0].arguments)
            )
            return Build(builds[0].function, arguments, builds[0].type)
        containers = [node for node in column if isinstance(node, Container)]
        if len(containers) == len(column):
            for forms in (containers, [container.compressed() for container in containers]):
                if len({(form.function, form.keys, len(form.runs)) for form in forms}) == 1 and _are_alike(forms):
                    return self.unify_items(forms)
        return self.parameter(tuple(column), name, default)

    def unify_items(self, containers: Sequence[Container]) -> Container:
        runs = []
        for index, run in enumerate(zip(*(container.runs for container in containers), strict=True)):
            items, counts = zip(*run, strict=True)
            name = containers[0].keys[index] if containers[0].keys else _role_of(items)
            runs.append((self.unify(items, name), self.unify(counts, "depth")))
        return Container(containers[0].function, tuple(runs), containers[0].keys)

    def parameter(
        self, column: tuple[Node, ...], name: str, default: Node | None, any_family: bool = False
    ) -> Parameter:
        name = _PLAINER.get(name, name)
        is_value = all(isinstance(node, Const) and node.type not in ("Tensor", "Any") for node in column)
        key = column, _FAMILIES.get(name.rstrip("0123456789"))
        if is_value and (found := self._shared.get(key)):
            if {name[:3], found.name[:3]} == {"in_", "out"}:
                found.name = name.partition("_")[2]
            return found
        if is_value and any_family and (found := next((p for p in self.parameters if p.column == column), None)):
            return found
        default = default if default in column else NOTHING if NOTHING in column else None
        self.parameters.append(Parameter(name, column, default))
        if is_value:
            self._shared[key] = self.parameters[-1]
        return self.parameters[-1]

    def finish(self, reserved: set[str]) -> list[Parameter]:
        """Express parameters by one another, name those that remain, and return them in the constructor's order."""
        numbers = {
            p: [n.number or 0 for n in p.column if isinstance(n, Const)] for p in self.parameters if p.type == "int"
        }
        for parameter, column in sorted(numbers.items(), key=lambda item: item[1]):
            for base, factors in numbers.items():
                if (
                    base.source is None
                    and base is not parameter
                    and (factor := _relation(parameter, column, base, factors)) is not None
                ):
                    parameter.source = base, factor
                    break
        free = [parameter for parameter in self.parameters if parameter.source is None]
        taken = set(reserved)
        for parameter in free:
            if parameter.name in taken and parameter.name in ("channels", "features"):
                parameter.name = f"hidden_{parameter.name}"
            parameter.name = syntax.unused_name(syntax.to_identifier(parameter.name), taken)
            taken.add(parameter.name)
        return sorted(free, key=lambda p: (p.default is not None, p.type != "int"))


def _are_alike(containers: Sequence[Container]) -> bool:
    """Whether the containers can share one expression: no repeated item may need a module as a parameter."""
    for run in zip(*(container.runs for container in containers), strict=True):
        items, counts = zip(*run, strict=True)
        if any(count != ONCE for count in counts) and not _can_repeat(Unifier().unify(items, "")):
            return False
    return True


def _relation(parameter: Parameter, column: list[int], base: Parameter, factors: list[int]) -> int | None:
    if (parameter.name, base.name) == ("padding", "kernel_size"):
        return 0 if column == [size // 2 for size in factors] else None
    if parameter.name in _FAMILIES or base.name in _FAMILIES:
        return None
    return next((factor for factor in range(2, 9) if column == [factor * size for size in factors]), None)


def _role_of(items: Sequence[Node]) -> str:
    names = {item.function.removeprefix("nn.") for item in items if isinstance(item, Build)}
    activations = {
        "ReLU",
        "ReLU6",
        "SiLU",
        "GELU",
        "Hardswish",
        "Hardsigmoid",
        "LeakyReLU",
        "Sigmoid",
        "Tanh",
        "Mish",
        "Identity",
    }
    return "activation" if names <= activations else "layer"


def express(node: Node) -> ast.expr:
    match node:
        case Const():
            return ast.parse(node.code, mode="eval").body
        case Parameter(source=None):
            return syntax.name(node.name)
        case Parameter(source=(base, 0)):
            return ast.BinOp(express(base), ast.FloorDiv(), syntax.literal(2))
        case Parameter(source=(base, factor)):
            return ast.BinOp(syntax.literal(factor), ast.Mult(), express(base))
        case Build():
            given = [argument for argument in node.arguments if argument.value != argument.default]
            keywords = {argument.name: express(argument.value) for argument in given if not argument.is_positional}
            return syntax.call(node.function, *(express(a.value) for a in given if a.is_positional), **keywords)
    assert isinstance(node, Container)
    return syntax.call(node.function, *contents(node))


def contents(container: Container) -> list[ast.expr]:
    """The arguments of the container's constructor."""
    if container.keys:
        values = [express(item) for item, _ in container.runs]
        table = ast.Dict([syntax.literal(key) for key in container.keys], values)
        if container.function != "nn.Sequential":
            return [table]
        if all(map(syntax.is_identifier, container.keys)):
            return [syntax.call("OrderedDict", **dict(zip(container.keys, values, strict=True)))]
        return [syntax.call("OrderedDict", table)]
    items: list[ast.expr] = []
    runs = container.compressed().runs
    for item, count in runs:
        if count == ONCE or (count == Const.of(2) and len(runs) > 1):
            items += [express(item) for _ in range(1 + (count != ONCE))]
        else:
            loop = ast.comprehension(ast.Name("_"), syntax.call("range", express(count)), [], 0)
            items.append(ast.Starred(ast.ListComp(express(item), [loop]), ast.Load()))
    if container.function == "nn.Sequential" or not items:
        return items
    return [items[0].value if len(items) == 1 and isinstance(items[0], ast.Starred) else syntax.list_of(items)]
