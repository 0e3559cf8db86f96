"""The IR as Python text and weights. Each stage is a module here; `emit` gives their order."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unjit.converter import runtime
from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.functions import write_class, write_function
from unjit.converter.emitter.modules.classes import Classes
from unjit.converter.emitter.modules.grouping import find_groups
from unjit.converter.emitter.namespace import Namespace
from unjit.converter.emitter.printer import print_module
from unjit.converter.emitter.spelling.spell import drop_unspelled_results
from unjit.converter.emitter.weights.codec import Weights
from unjit.converter.emitter.weights.safetensors_file import write_safetensors
from unjit.passes.ir import Program
from unjit.passes.pipeline import make_pythonic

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
    """Write the program as Python.

    This changes `program`, so it cannot be used again. `libraries` are the modules and shared libraries that define its
    custom ops.
    """
    effectful = make_pythonic(program, runtime)
    for method in program.methods():
        drop_unspelled_results(method)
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


def _library_lines(program: Program, libraries: Sequence[str]) -> list[str]:
    used = {op.kind.partition("::")[0] for method in program.methods() for op in method.walk()}
    lines = []
    for library in dict.fromkeys([*(name for name in _OP_LIBRARIES if name in used), *libraries]):
        if all(map(syntax.is_identifier, library.split("."))) and not Path(library).is_file():
            lines.append(f"import {library}  # noqa: F401 (it registers ops)")
        else:
            lines.append(f"torch.ops.load_library({str(Path(library).resolve())!r})")
    return lines
