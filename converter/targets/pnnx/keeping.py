"""The modules that become one node each: those that `moduleop` names, and attention layers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor

from unjit.converter.targets.pnnx.attention import Attention, as_attention
from unjit.converter.values import tensors
from unjit.passes.ir import Module, Program


class Kept(NamedTuple):
    type: str
    module: Module
    weights: dict[str, Tensor]
    run: Callable[[dict[str, Any]], list[Any]]
    attention: Attention | None = None


class Keeper:
    def __init__(self, program: Program, classes: Collection[str]) -> None:
        self._named = {
            module: (name, weights_of(module))
            for module in program.root.walk()
            if module.parent and (name := module.class_name.removeprefix("__torch__.")) in classes
        }
        self.classes = {name for name, _ in self._named.values()}  # those that the model has

    def __call__(self, module: Module, run: Callable[[dict[str, Any]], list[Any]], args: dict[str, Any]) -> Kept | None:
        if module in self._named:
            name, weights = self._named[module]
            return Kept(name, module, weights, run)
        if module.short_class_name == "MultiheadAttention":
            weights, results = weights_of(module), list(tensors(run(args)))
            if attention := as_attention(module, weights, list(tensors(args)), results):
                return Kept("nn.MultiheadAttention", module, weights, run, attention)
        return None


def weights_of(module: Module) -> dict[str, Tensor]:
    return {
        attribute.path.removeprefix(f"{module.path}."): attribute.value
        for below in module.walk()
        for attribute in below.attributes.values()
        if attribute.role in ("parameter", "buffer") and isinstance(attribute.value, Tensor)
    }
