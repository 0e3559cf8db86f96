"""Give each stored tensor a module, and turn ops into standard `nn` layers where possible."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import partial

import torch
from torch import nn

from unjit.converter.sources.flat.layers import ROLES, layer_for, weights_of
from unjit.converter.sources.flat.paths import Path, common_prefix, module_at
from unjit.converter.sources.onnx.scopes import Scopes, to_path
from unjit.passes.analysis.standard_layers import describe
from unjit.passes.ir import Arg, Attribute, Module, Op, identity, is_literal, leaves


class Placement:
    """`paths` says in which module's code each op stands. An op that becomes a layer moves to the layer's caller."""

    def __init__(self, root: Module, paths: dict[Op, Path], scopes: Scopes) -> None:
        self.root = root
        self.paths = paths
        self.scopes = scopes
        self._members: defaultdict[Path, list[Op]] = defaultdict(list)
        for op, path in paths.items():
            self._members[path].append(op)
        self._parents = {path[:length] for path in self._members for length in range(len(path))}
        self._layers: dict[Path, Hashable] = {}
        self._unnamed: dict[tuple[Path, Hashable], Path] = {}
        self._counts: Counter[tuple[Path, str]] = Counter()
        self._homes: dict[tuple[Path, Attribute], Attribute] = {}

    def place(self) -> None:
        for op in self.paths:
            module_at(self.root, self.paths[op] if self.paths[op] in self._parents else self.paths[op][:-1])
            self._make_layer(op)
        for path in self.paths.values():
            module_at(self.root, path)
        for op, path in self.paths.items():
            op.map_args(partial(self._at_home, op, path))

    def _make_layer(self, op: Op) -> None:
        name, stem = layer_for(op)
        weights = weights_of(op)
        if not hasattr(nn, name) or not all(isinstance(weight, Attribute) for weight in weights.values()):
            return
        path = self._path_for(op, name, stem, weights)
        if path is None:
            return
        parent = module_at(self.root, path[:-1])
        layer = parent.children[path[-1]] if path in self._layers else _new_layer(parent, path[-1], name, weights)
        before = dict(op.args)
        own = {"params": tuple(layer.attributes.values())} if "params" in before else layer.attributes
        op.become(op.kind, before | {key: value for key, value in own.items() if key in before})
        op.layer = layer
        if describe(op) is None:
            op.become(op.kind, before)
            op.layer = None
            return
        parent.children[layer.name] = layer
        self._layers[path] = _key(op, before)
        scope = self.paths[op]
        if path[: len(scope)] != scope or path == scope:
            for other in self._members.pop(scope):
                self.paths[other] = scope[:-1]

    def _path_for(self, op: Op, name: str, stem: str, weights: dict[str, Attribute]) -> Path | None:
        scope, key = self.paths[op], _key(op, op.args)
        names = [to_path(weight.name) for weight in weights.values() if weight.name]
        named = next((path[:-1] for path in names if path[-1] in ROLES), None)
        if known := self._unnamed.get((scope, key)):
            return known
        if scope in self._members and self._fills_its_scope(op, named):
            # A batch norm that was folded into a convolution gave the op its scope, but not its weight's name.
            # The TorchScript exporter leaves a `ModuleDict` out of the scope.
            is_other = not self.scopes.classes.get(scope, name).endswith(name) or (named or ())[-1:] == scope[-1:]
            is_beside = named and common_prefix(named, scope) == scope[:-1] and self._is_free(named, key)
            path = named if named and is_other and is_beside else scope
            self._unnamed[scope[:-1], key] = path
            return path
        if not weights:
            return None
        if named and named != scope and named[: len(scope)] == scope and self._is_free(named, key):
            return named
        while True:
            self._counts[scope, stem] += 1
            if self._is_free(path := (*scope, f"{stem}{self._counts[scope, stem]}"), None):
                return self._unnamed.setdefault((scope, key), path)

    def _fills_its_scope(self, op: Op, named: Path | None) -> bool:
        """Whether the op's module was that layer. An exporter may have put a few ops around it."""
        scope = self.paths[op]
        if not scope or scope in self._parents or not self._is_free(scope, None, but=scope):
            return False
        others = [other for other in self._members[scope] if _key(other, other.args) != _key(op, op.args)]
        has_more_weights = any(a.role == "parameter" for o in others for a in o.operands if isinstance(a, Attribute))
        is_layer = named == scope or "params" in op.args or self.scopes.classes.get(scope, "").startswith("torch.nn.")
        is_alone = not any(weights_of(other) for other in others)
        return not others or bool(weights_of(op) and is_layer and is_alone and not has_more_weights)

    def _is_free(self, path: Path, key: Hashable, but: Path | None = None) -> bool:
        if path in self._layers:
            return self._layers[path] == key
        if any(path[:length] in self._layers for length in range(len(path))):
            return False
        module: Module | None = self.root
        for name in path:
            module = module and module.children.get(name)
        return module is None and path not in self._parents and (path == but or path not in self._members)

    def _at_home(self, op: Op, scope: Path, leaf: Arg) -> Arg:
        """A tensor that several modules read is an attribute of each, and these are tied."""
        if not isinstance(leaf, Attribute) or leaf.owner is op.layer:
            return leaf
        if (scope, leaf) not in self._homes:
            *place, name = to_path(leaf.name) or ("constant",)
            is_below = tuple(place[: len(scope)]) == scope and self._can_hold(tuple(place))
            owner = module_at(self.root, tuple(place) if is_below else scope)
            name = owner.free_name(name)
            tensor = leaf.value.clone() if leaf.role == "constant" and leaf.value.numel() < 1024 else leaf.value
            tensor.requires_grad_(leaf.role == "parameter")
            self._homes[scope, leaf] = owner.attributes[name] = Attribute(owner, name, tensor, leaf.role)
        return self._homes[scope, leaf]

    def _can_hold(self, path: Path) -> bool:
        module: Module | None = self.root
        for length, name in enumerate(path, 1):
            if path[:length] in self._layers or (module and name in module.attributes):
                return False
            module = module and module.children.get(name)
        return True


def _key(op: Op, args: Arg) -> Hashable:
    """Equal for the calls of one layer."""
    weights = (id(leaf.value) for leaf in leaves(tuple(args.values())) if isinstance(leaf, Attribute))
    return op.kind, *weights, *(identity(arg) for arg in args.values() if is_literal(arg))


def _new_layer(parent: Module, name: str, class_name: str, weights: dict[str, Attribute]) -> Module:
    layer = Module(name, f"{getattr(nn, class_name).__module__}.{class_name}", parent)
    for key, weight in weights.items():
        # Exporters store equal tensors once. Equal vectors, as in untrained norms, are not tied weights.
        tensor = weight.value.clone() if weight.value.dim() == 1 else weight.value
        layer.attributes[key] = Attribute(layer, key, tensor, ROLES.get(key, "parameter"))  # type: ignore[arg-type]
    if "running_mean" in weights:
        layer.attributes["num_batches_tracked"] = Attribute(layer, "num_batches_tracked", torch.tensor(0), "buffer")
    return layer
