"""Decide which instances print as one class: those that differ only in numbers and in their children."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from unjit.converter.emitter.spelling.indexing import STEPS
from unjit.passes.analysis.fingerprint import (
    called_module,
    fingerprint_of,
    is_numbered,
    is_simple_call,
    modules_named_by,
)
from unjit.passes.ir import Arg, Block, Method, Module, Op, identity, is_literal, map_leaves
from unjit.passes.pythonic.chains import CONTAINERS, is_chain, is_identity

_MODES = ("alpha", "reduction", "interpolation_mode", "padding_mode")


@dataclass(eq=False)
class Group:
    """The first instance's methods are printed. Other instances may lack its `optional` children."""

    instances: list[Module]
    optional: set[Module] = field(default_factory=set)


def container_class(module: Module) -> str | None:
    """The standard container that the module prints as, if it needs no class of its own."""
    name = module.class_name.removeprefix(CONTAINERS)
    if module.parent is None or name == module.class_name:
        return None
    if name == "ParameterList":
        is_plain = list(module.attributes) == [str(index) for index in range(len(module.attributes))]
        return f"nn.{name}" if is_plain and all(a.role == "parameter" for a in module.attributes.values()) else None
    if module.attributes or (module.methods and not is_chain(module)):
        return None
    is_list = is_numbered(module) or not module.children
    return f"nn.{name}" if name in ("Sequential", "ModuleDict") or (name == "ModuleList" and is_list) else None


def base_class(module: Module) -> str:
    if is_chain(module):
        return "nn.Sequential"
    if module.class_name == f"{CONTAINERS}ModuleDict" or module.class_name == f"{CONTAINERS}ParameterList":
        return f"nn.{module.short_class_name}"
    return "nn.ModuleList" if is_numbered(module) else "nn.Module"


def map_numbers(method: Method, change: Callable[[Op | Block, str, Arg], Arg]) -> None:
    """Visit each number, or list of axes, in a fixed order. `change` gets its holder and its argument's name."""

    def changed(holder: Op | Block, name: str, arg: Arg) -> Arg:
        if type(arg) is tuple and name in ("dim", "dims") and arg and is_literal(arg):
            return change(holder, name, arg)
        return map_leaves(arg, lambda leaf: change(holder, name, leaf) if type(leaf) in (int, float) else leaf)

    for op in method.walk():
        op.become(
            op.kind, {name: arg if _is_structure(op, name) else changed(op, name, arg) for name, arg in op.args.items()}
        )
        for block in op.blocks:
            block.results = changed(block, "value", block.results)


def _is_structure(op: Op, name: str) -> bool:
    """Whether the argument decides how the op is written, so that instances must agree in it."""
    is_named = name in (*_MODES, "start" if op.kind == "prim::Loop" else "dim" if op.kind in STEPS else "")
    return is_named and is_literal(op.args[name])


def _without_numbers(leaf: Arg) -> Hashable:
    return ("any", type(leaf).__name__) if type(leaf) in (int, float) else identity(leaf)


def _key(module: Module, absent: Container[Module] = (), bypassed: Container[Module] = ()) -> Hashable:
    base = base_class(module)
    methods = () if base == "nn.Sequential" else module.methods.values()
    return (
        module.class_name,
        module.parent is None,
        base,
        tuple(name for name, child in module.children.items() if child not in absent),
        tuple((name, attribute.role, attribute.type) for name, attribute in module.attributes.items()),
        tuple((method.name, fingerprint_of(method, _without_numbers, bypassed)) for method in methods),
        tuple(
            identity(arg)
            for m in methods
            for op in m.walk()
            for name, arg in op.args.items()
            if _is_structure(op, name)
        ),
    )


def find_groups(root: Module) -> list[Group]:
    """One group per class, each after those of its children."""
    groups: dict[Hashable, Group] = {}
    for module in _children_first(root):
        if module is root or not (module.recipe or container_class(module)):
            groups.setdefault(_key(module), Group([])).instances.append(module)
    _join_those_with_fewer_children(groups)
    return _in_order(list(groups.values()))


def _children_first(module: Module) -> Iterable[Module]:
    for child in () if module.recipe else module.children.values():
        yield from _children_first(child)
    yield module


def _join_those_with_fewer_children(groups: dict[Hashable, Group]) -> None:
    """A block that lacks its `downsample`, or has an `nn.Identity` for it, is the same class as one with it."""
    kin: defaultdict[str, list[Hashable]] = defaultdict(list)
    for key, group in groups.items():
        if base_class(group.instances[0]) == "nn.Module":
            kin[group.instances[0].class_name].append(key)
    for keys in kin.values():
        keys.sort(key=lambda key: -len(_active_children(groups[key].instances[0])))
        for index, key in enumerate(keys):
            names = groups[key].instances[0].children
            active = set().union(*map(_active_children, groups[key].instances))
            for fuller in (groups[other] for other in keys[:index] if other in groups):
                model = fuller.instances[0]
                absent = {child for name, child in model.children.items() if name not in names}
                bypassed = {child for name, child in model.children.items() if name not in active}
                if _are_only_called(bypassed, model) and _key(model, absent, bypassed) == key:
                    fuller.instances += groups.pop(key).instances
                    fuller.optional |= absent
                    break


def _active_children(module: Module) -> list[str]:
    return [name for name, child in module.children.items() if not is_identity(child)]


def _are_only_called(children: set[Module], parent: Module) -> bool:
    return all(
        called_module(op) is child and is_simple_call(op)
        for method in parent.methods.values()
        for op in method.walk()
        for child in children
        if any(map(child.contains, modules_named_by(op)))
    )


def _in_order(groups: list[Group]) -> list[Group]:
    group_of = {instance: group for group in groups for instance in group.instances}

    def needed_by(module: Module) -> Iterable[Group]:
        for child in () if module.recipe else module.children.values():
            yield from [group_of[child]] if child in group_of else needed_by(child)

    needs = {group: list(dict.fromkeys(g for i in group.instances for g in needed_by(i))) for group in groups}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:  # a class that holds itself: one class per level
        return _in_order(
            [part for group in groups for part in (_by_height(group) if group in error.args[1] else [group])]
        )
    ordered: dict[Group, None] = {}

    def place(group: Group) -> None:
        for needed in () if group in ordered else needs[group]:
            place(needed)
        ordered.setdefault(group)

    for group in sorted(groups, key=lambda group: group.instances[0].parent is not None):
        place(group)
    return list(ordered)


def _by_height(group: Group) -> list[Group]:
    def height(module: Module) -> int:
        return 1 + max(map(height, module.children.values()), default=0)

    levels: defaultdict[Hashable, list[Module]] = defaultdict(list)
    for instance in group.instances:
        levels[height(instance), tuple(instance.children)].append(instance)
    return [Group(instances) for instances in levels.values()]
