"""The IR as Python text and weights. Each stage is a module here; `emit` gives their order."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from converter.emitter import syntax
from converter.emitter.bodies.functions import write_class, write_function
from converter.emitter.modules.classes import Classes
from converter.emitter.modules.grouping import find_groups, is_chain
from converter.emitter.namespace import Namespace
from converter.emitter.printer import print_module
from converter.emitter.spelling.spell import drop_unspelled_results
from converter.emitter.structure.control import restore_jumps
from converter.emitter.structure.devices import free_devices
from converter.emitter.structure.floats import arguments_to_convert, convert_arguments, refuse_nan, round_factors
from converter.emitter.structure.functionals import restore_normalize
from converter.emitter.structure.idioms import copy_changed_arguments, restore_idioms
from converter.emitter.structure.indices import keep_tensor_indices
from converter.emitter.structure.integers import wrap_integers
from converter.emitter.structure.iteration import restore_counted_loops, restore_iterables
from converter.emitter.structure.layers import restore_layers
from converter.emitter.structure.layout import lower_layouts
from converter.emitter.structure.ranks import keep_spelled_ranks
from converter.emitter.structure.rolling import roll_loops
from converter.emitter.structure.signatures import tidy_signatures
from converter.emitter.structure.tidy import drop_unused, merge_equal_methods, tidy_constants
from converter.emitter.weights.codec import Weights
from converter.emitter.weights.safetensors_file import write_safetensors
from passes.context import Context
from passes.ir import Module, Op, Program

_OP_LIBRARIES = ("torchvision", "torchaudio")


@dataclass(frozen=True)
class Emitted:
    code: str
    classes: int
    _weights: Weights

    def write_weights(self, path: Path) -> None:
        strides = self._weights.strides
        write_safetensors(path, self._weights.entries, {"strides": json.dumps(strides)} if strides else {})


def emit(program: Program, libraries: Sequence[str] = ()) -> Emitted:
    """Uses the program up. `libraries` are the modules and shared libraries that define its custom ops."""
    effectful = _restructure(program)
    namespace = Namespace()
    for op in (op for method in program.methods() for op in method.walk("prim::CallPython")):
        namespace.function(op.callee)  # first, as these keep their names
    weights = Weights(program.root, namespace)
    classes = Classes(namespace, weights, effectful)
    groups = find_groups(program.root)
    own_classes = [definition for definition in program.classes if not definition.is_imported]
    definitions = [
        *(write_class(definition, namespace, effectful) for definition in own_classes),
        *(write_function(function, namespace, effectful) for function in program.functions),
        *map(classes.define, groups),
    ]
    title = f"{syntax.to_identifier(program.root.short_class_name)}, converted from {program.source_format} by unjit."
    code = print_module(title, definitions, namespace, weights, _library_lines(program, libraries))
    return Emitted(code, len(groups) + len(own_classes), weights)


def _restructure(program: Program) -> set[Op]:
    """Bring the IR into the shape of the Python. Returns the ops that may be neither dropped nor reordered."""
    for method in program.methods():
        restore_counted_loops(method)
    context = Context(program)
    wrap_integers(context)
    arguments = arguments_to_convert(context)
    for method in program.methods():
        keep_tensor_indices(method, context)
        round_factors(method, context)
    lower_layouts(program)
    for method in program.methods():
        free_devices(method)
        refuse_nan(method)
    context.refresh()
    effects = context.effects
    effectful = {op for method in program.methods() for op in method.walk() if effects.has_effect(op)}
    copy_changed_arguments(program, effects)
    restore_layers(context)
    keep_spelled_ranks(program, effects)
    for method in program.methods():
        restore_idioms(method)
        restore_normalize(method)
        restore_jumps(method, effectful)
        restore_iterables(method, effects)
        drop_unspelled_results(method)
        drop_unused(method.body, effectful)
    convert_arguments(arguments)
    tidy_signatures(program)
    tidy_constants(program)
    merge_equal_methods(program)
    for method in program.methods():
        if isinstance(method.owner, Module) and not is_chain(method.owner):
            roll_loops(method.body, method.owner, effectful)
    return effectful


def _library_lines(program: Program, libraries: Sequence[str]) -> list[str]:
    used = {op.kind.partition("::")[0] for method in program.methods() for op in method.walk()}
    lines = []
    for library in dict.fromkeys([*(name for name in _OP_LIBRARIES if name in used), *libraries]):
        if all(map(syntax.is_identifier, library.split("."))) and not Path(library).is_file():
            lines.append(f"import {library}  # noqa: F401 (it registers ops)")
        else:
            lines.append(f"torch.ops.load_library({str(Path(library).resolve())!r})")
    return lines
