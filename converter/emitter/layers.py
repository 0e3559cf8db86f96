"""Turn the ops that were inlined from a standard layer back into calls of that layer."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from passes.ir import Attribute, Module, Op, Program
from passes.standard_layers import LayerCall, describe, guess_settings, layer_class


def restore_layers(program: Program) -> None:
    """Afterwards a module that prints as a standard layer has a `recipe`."""
    calls: defaultdict[Module, list[tuple[Op, LayerCall]]] = defaultdict(list)
    for method in program.methods():
        for op in method.walk():
            if op.layer and (call := describe(op)):
                calls[op.layer].append((op, call))
    for module in program.root.walk():
        cls = layer_class(module)
        if module.recipe or module.methods or module.children or module.parent is None:
            continue
        if cls and calls[module] and _has_only_weights(module):
            settings = calls[module][0][1].settings
            module.recipe = cls, settings
            for op, call in calls[module]:
                if call.settings == settings:
                    _call_layer(op, call)
        elif not module.attributes and not (cls and "container" in cls.__module__):
            module.recipe = nn.Identity, {}  # it never runs, or a trace kept nothing of it
        elif cls and _has_only_weights(module) and (guess := guess_settings(module)) is not None:
            module.recipe = cls, guess


def _has_only_weights(module: Module) -> bool:
    return all(_is_weight(attribute) for attribute in module.attributes.values())


def _is_weight(attribute: Attribute) -> bool:
    return attribute.role in ("parameter", "buffer")


def _call_layer(op: Op, call: LayerCall) -> None:
    if op.kind.startswith("aten::adaptive_max_pool") and not call.settings.get("return_indices"):
        op.results = op.results[:1]
    op.become("prim::CallLayer", {f"_{index}": arg for index, arg in enumerate(call.inputs)})
    for absorbed in call.absorbed:
        absorbed.erase()
