"""An exported program's tree of modules, from the paths of its tensors and the stack that each node has."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial

from torch import Tensor, nn

from unjit.converter.sources.exported.builder import Calls
from unjit.converter.sources.exported.file import ProgramFile
from unjit.converter.sources.flat.layers import layer_for, weights_of
from unjit.converter.sources.flat.paths import Path, module_at
from unjit.passes.analysis.standard_layers import describe, layer_class
from unjit.passes.ir import Arg, Attribute, Block, Module, Op

_ENTRY = re.compile(r"([^;]*?),((?:[^,;()]|\([^()]*\))*),([\w.<>]+)(?:;|$)")
_IN_A_SLICE = re.compile(r"slice\([^()]*\)\.|_modules\.")


def path_of(module: Module) -> Path:
    return (*path_of(module.parent), module.name) if module.parent else ()


def stack_entries(stack: str) -> list[tuple[str, str, str]]:
    """Each call's name, its module's path, and its class."""
    return [] if "_empty_nn_module_stack" in stack else _ENTRY.findall(stack)


class Tree:
    def __init__(self, file: ProgramFile, tensors: Mapping[str, Tensor]) -> None:
        self.root = Module("", "")
        self.class_name = "Model"
        self.attributes: dict[str, Attribute] = {}  # by their names in the graph
        self._order = {tuple(name.split(".")): at for at, name in enumerate(file.modules)}
        self.calls_of = cache(self._calls_of)
        for name, stored in file.stored.items():
            *path, last = stored.path.split(".")
            owner = module_at(self.root, tuple(path))
            role = "plain" if stored.role == "unsaved" else stored.role
            self.attributes[name] = Attribute(owner, last, tensors[name], role)  # type: ignore[arg-type]
            if role != "constant":  # which goes where it is read
                owner.attributes[last] = self.attributes[name]

    def _calls_of(self, stack: str) -> Calls | None:
        """A module that its caller does not hold is left out, so that its ops count as the caller's."""
        if not (entries := stack_entries(stack)):
            return None
        calls: Calls = {}
        around: Path = ()
        for key, name, class_name in entries:
            path, class_name = tuple(_IN_A_SLICE.sub("", name).split(".")), re.sub(r"[<>]", "_", class_name)
            if not name:
                self.class_name = self.class_name if "GraphModule" in class_name else class_name
            elif path in self._order and len(path) > len(around) and path[: len(around)] == around:
                calls[around := path] = key
                module_at(self.root, path).class_name = class_name
        return calls

    def sort_children(self) -> None:
        for module in self.root.walk():
            path, last = path_of(module), len(self._order)
            module.children = dict(sorted(module.children.items(), key=lambda x: self._order.get((*path, x[0]), last)))

    def inline_layers(self, origins: dict[Op, Calls]) -> None:
        """Move the ops of each standard layer's call to its caller, if one of them is the op that it is known by."""
        runs: defaultdict[tuple[object, ...], list[Op]] = defaultdict(list)
        for op, calls in origins.items():
            if op.block is not None:
                runs[tuple(calls.items())].append(op)
        for ops in runs.values():
            *outer, (path, _) = origins[ops[0]].items() or [((), "")]
            module = module_at(self.root, path)
            if layer_class(module) and not module.children and self._become_layer(ops, module):
                origins.update((op, dict(outer)) for op in ops)
            for op in (op for op in ops if op.layer is None):
                self._find_layer(op, module)

    def _become_layer(self, ops: list[Op], layer: Module) -> bool:
        before = [dict(op.args) for op in ops]
        for op in ops:
            op.layer = layer
            op.map_args(partial(_twin_within, layer))
        if sum(describe(op) is not None for op in ops) == 1 and not any(op.blocks for op in ops):
            return True
        for op, args in zip(ops, before, strict=True):
            op.layer = None
            op.become(op.kind, args)
        return False

    def _find_layer(self, op: Op, scope: Module) -> None:
        """The nodes in a branch or a loop have no stack, but the paths of their weights tell."""
        name = layer_for(op)[0]
        owners = (weight.owner for weight in weights_of(op).values() if isinstance(weight, Attribute))
        for owner in (each for each in owners if each is not scope and scope.contains(each) and not each.children):
            before = owner.class_name
            if op.layer is None and hasattr(nn, name):
                owner.class_name = before or f"{getattr(nn, name).__module__}.{name}"
                owner.class_name = owner.class_name if self._become_layer([op], owner) else before

    def bring_attributes_near(self, body: Block, origins: dict[Op, Calls]) -> list[Op]:
        """A module reads only what is at or below it. For anything else, returns an op that reads it at the top."""
        reads: dict[Attribute, Op] = {}
        constants: dict[tuple[Module, Attribute], Attribute] = {}

        def near(scope: Module, arg: Arg) -> Arg:
            if not isinstance(arg, Attribute):
                return arg
            if arg.role == "constant":
                if (scope, arg) not in constants:
                    constants[scope, arg] = scope.add_constant("constant", arg.value.clone())
                return constants[scope, arg]
            if scope.contains((arg := _twin_within(scope, arg)).owner):
                return arg
            if arg not in reads:
                reads[arg] = body.link(Op("prim::GetAttr", {"attribute": arg}), None, body.first)
                reads[arg].result.name = arg.name
            return reads[arg].result

        for op in list(body.walk()):
            change = partial(near, module_at(self.root, max(origins[op], key=len, default=())))
            op.map_args(change)
            for block in op.blocks:
                block.map_args(change)
        body.map_args(partial(near, self.root))
        origins |= {op: {} for op in reads.values()}
        return list(reads.values())


def _twin_within(scope: Module, arg: Arg) -> Arg:
    """The graph reads tied tensors under one of their names."""
    if not isinstance(arg, Attribute) or scope.contains(arg.owner):
        return arg
    return next((a for module in scope.walk() for a in module.attributes.values() if a.value is arg.value), arg)
