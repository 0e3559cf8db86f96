"""Turn the ops and methods of standard layers back into calls of those layers."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from unjit.passes.analysis.standard_layers import LayerCall, describe, guess_settings, layer_class
from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Arg, Method, Module, Op, Value, leaves, rename
from unjit.passes.pythonic.layer_patterns import describe_method
from unjit.passes.pythonic.layer_ranks import at_every_rank, holds_at_every_rank


@whole_program
def restore_layers(context: Context) -> int:
    """Afterwards a module that prints as a standard layer has a `recipe`."""
    program = context.program
    inlined: defaultdict[Module, list[tuple[Op, LayerCall]]] = defaultdict(list)
    callers: defaultdict[Method, list[Op]] = defaultdict(list)
    for method in program.methods():
        for op in method.walk():
            if (
                op.layer
                and (call := describe(op))
                and (call := at_every_rank(op, call, op.layer.short_class_name, context))
            ):
                inlined[op.layer].append((op, call))
            if op.kind == "prim::Call":
                callers[op.callee].append(op)
    for module in program.root.walk():
        if not (module.recipe or module.methods or module.children or module.parent is None):
            _restore_inlined(module, inlined[module])
    for module in program.root.walk():
        if module.methods and not (module.recipe or module.children or inlined[module]):
            _restore_whole(module, callers, context)
    return sum(bool(module.recipe) for module in program.root.walk())


def _restore_inlined(module: Module, calls: list[tuple[Op, LayerCall]]) -> None:
    cls = layer_class(module)
    if cls and calls and _has_only_weights(module):
        module.recipe = cls, calls[0][1].settings
        for op, call in calls:
            if call.settings == module.recipe[1]:
                _call_layer(op, module, call.inputs, call.outputs)
                for absorbed in call.absorbed:
                    absorbed.erase()
    elif not module.attributes and not (cls and "container" in cls.__module__):
        module.recipe = nn.Identity, {}  # the module never runs, or the trace recorded no op for it
    elif cls and _has_only_weights(module) and (guess := guess_settings(module)) is not None:
        module.recipe = cls, guess


def _restore_whole(module: Module, callers: dict[Method, list[Op]], context: Context) -> None:
    """Restore a layer that kept its methods, if each method is one call of that layer with the same settings."""
    cls = layer_class(module)
    calls = {method: call for method in module.methods.values() if (call := describe_method(method, module))}
    if cls is None or len(calls) != len(module.methods) or any(a.role == "plain" for a in module.attributes.values()):
        return
    settings = next(iter(calls.values())).settings
    if any(call.settings != settings or not _can_stand_for(call, method) for method, call in calls.items()):
        return
    if not all(holds_at_every_rank(method, call, cls.__name__, context) for method, call in calls.items()):
        return
    module.recipe = cls, settings
    if module.parent is None:
        return
    for method, call in calls.items():
        for op in callers[method]:
            given = dict(zip(method.body.params, op.args.values(), strict=True))
            results = dict(zip(method.body.results, op.results, strict=True))
            outputs = [results.get(output) or Value(op, output.type) for output in call.outputs]
            _call_layer(op, module, [rename(arg, given) for arg in call.inputs], outputs)
    module.methods.clear()


def _can_stand_for(call: LayerCall, method: Method) -> bool:
    """Whether the call can replace the method. The order of inputs and results matters only for the root."""
    inputs, params, results = list(leaves(tuple(call.inputs))), method.body.params, list(method.body.results)
    if isinstance(method.owner, Module) and method.owner.parent is None:
        return method.name == "forward" and call.inputs == params and call.outputs == results
    return all(arg in params for arg in inputs) and all(result in call.outputs for result in results)


def _has_only_weights(module: Module) -> bool:
    return all(attribute.role in ("parameter", "buffer") for attribute in module.attributes.values())


def _call_layer(op: Op, layer: Module, inputs: list[Arg], outputs: list[Value]) -> None:
    op.become("prim::CallLayer", {f"_{index}": arg for index, arg in enumerate(inputs)})
    op.layer, op.callee, op.results = layer, None, outputs
