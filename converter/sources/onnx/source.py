"""An ONNX file as the source of a conversion."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import GraphProto, TypeProto

from unjit.converter.errors import UnsupportedError
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.sources.interface import Parameter, Signature
from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.onnx.file import read_model, read_structure, require_valid
from unjit.converter.sources.onnx.program import inputs_of, parameter_names, read_program
from unjit.converter.sources.onnx.rewriting import STAGES
from unjit.converter.sources.onnx.running import OnnxModel
from unjit.converter.sources.onnx.structure import nodes_of
from unjit.converter.sources.onnx.terms import DTYPES, Term
from unjit.converter.values import error_line
from unjit.passes.ir import Program

# What a dynamic axis gets when nobody gives a size.
_BATCH, _LENGTH, _SIDE = 1, 16, 64


class OnnxSource:
    kind = "ONNX"
    shares_kernels = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.libraries: list[str] = []
        model, _ = read_structure(path)
        inputs, names = inputs_of(model.graph), parameter_names(model.graph)
        results = [_annotation(info.type) for info in model.graph.output]
        self.methods = {
            "forward": Signature(
                "forward",
                tuple(Parameter(name, _annotation(info.type)) for name, info in zip(names, inputs, strict=True)),
                results[0] if len(results) == 1 else f"Tuple[{', '.join(results)}]",
            )
        }
        specs = tuple(_spec(Term(info.type)) for info in inputs)
        self.recorded_inputs: dict[str, tuple[Any, ...]] = {"forward": specs} if all(specs) else {}
        self.declared = [tuple(Term(info.type).dims) for info in inputs] if self.recorded_inputs else None
        self.left_out: dict[str, str] = {}
        self.declared_inputs = [_declared(name, Term(info.type)) for name, info in zip(names, inputs, strict=True)]
        self.port_names: tuple[list[str], list[str]] | None = _port_names(model.graph)
        self.free_axes: frozenset[tuple[int, int]] | None = _free_axes([Term(info.type) for info in inputs])
        self.ops = Counter(f"{node.domain or 'onnx'}::{node.op_type}" for node in nodes_of(model))
        opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
        self.description = f"ONNX, opset {opset}"
        self.extra_files: list[str] = []

    @cached_property
    def executors(self) -> Sequence[str]:
        """The ways to run the file.

        All but the first expose intermediate values, for a model that amplifies rounding.
        """
        first = self._runnable.executor
        return (first, *(f"{first} at the {stage}" for stage in STAGES if first == "onnxruntime"))

    @cached_property
    def _runnable(self) -> OnnxModel:
        return self._opened("")

    def _opened(self, stage: str) -> OnnxModel:
        try:
            return OnnxModel(self.path, stage)
        except Exception as error:  # neither runtime has one class for its refusals
            raise UnsupportedError(
                f"{self.path} cannot be verified: neither onnxruntime nor ONNX's reference evaluator can run it",
                self.explain(error),
                f"For unverified Python: {shlex.join(['unjit', 'convert', str(self.path), '--no-verify'])}",
            ) from error

    def program(self) -> Program:
        try:
            return read_program(read_model(self.path))
        except (LookupError, ArithmeticError, AssertionError, AttributeError, TypeError, ValueError):
            require_valid(self.path)  # the rules count on what ONNX's checker demands; past that, the fault is ours
            raise

    def load(self, executor: str) -> Loaded:
        stage = executor.partition(" at the ")[2]
        model = self._opened(stage) if stage else self._runnable
        vars(self).pop("_runnable", None)
        return model.loaded()

    def drop_first_executor(self) -> bool:
        return False

    def is_raised_on_purpose(self, error: Exception) -> bool:
        return False

    def explain(self, error: Exception) -> str:
        """Without onnxruntime's error codes and the places in its own source."""
        noise = r"^\w+: (\[ONNXRuntimeError\] : \d+ : \w+ : )?|/\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? "
        return re.sub(noise, "", error_line(error))[:600]

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        return {}


def _port_names(graph: GraphProto) -> tuple[list[str], list[str]]:
    """An output that is also an input, or is listed twice, gets an underscore."""
    inputs = [info.name for info in inputs_of(graph)]
    names = list(inputs)
    for name in (info.name for info in graph.output):
        while name in names:
            name += "_"
        names.append(name)
    return inputs, names[len(inputs) :]


def _free_axes(inputs: Sequence[Term]) -> frozenset[tuple[int, int]] | None:
    if any(declared.shape is None for declared in inputs):
        return None
    sizes = ((number, axis, size) for number, declared in enumerate(inputs) for axis, size in enumerate(declared.dims))
    return frozenset((number, axis) for number, axis, size in sizes if not isinstance(size, int))


def _annotation(type: TypeProto) -> str:
    if type.HasField("sequence_type"):
        return f"List[{_annotation(type.sequence_type.elem_type)}]"
    return f"Optional[{_annotation(type.optional_type.elem_type)}]" if type.HasField("optional_type") else "Tensor"


def _spec(declared: Term) -> TensorSpec | None:
    if declared.shape is None or declared.element not in DTYPES:
        return None
    usual = [_BATCH, *[_SIDE if declared.rank == 4 and axis > 1 else _LENGTH for axis in range(1, declared.rank)]]
    sizes = (size if isinstance(size, int) else usual[axis] for axis, size in enumerate(declared.dims))
    return TensorSpec(tuple(sizes), declared.dtype)


def _declared(name: str, declared: Term) -> str:
    shape = (
        "..." if declared.shape is None else ", ".join("?" if size is None else str(size) for size in declared.shape)
    )
    return f"{name}: {str(DTYPES.get(declared.element, 'other')).removeprefix('torch.')}[{shape}]"
