"""The steps of torch's exporter, taken one by one, since its own entry point drops what it assumed about the sizes."""

from __future__ import annotations

import functools
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from onnxscript.version_converter import convert_version
from torch import Tensor, nn
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes, _registration

from unjit.converter.targets.onnx.checks import assert_valid_ids, enforce_assertions, take_assertions
from unjit.converter.targets.onnx.decompositions import DECOMPOSITIONS
from unjit.converter.targets.onnx.kernels import correct_kernels
from unjit.converter.targets.onnx.sizes import Assumptions, Axes
from unjit.converter.targets.onnx.tracing import Traced, recording
from unjit.converter.targets.onnx.translations import TRANSLATIONS, exact_constants, narrow_python_floats

OPSET = 20  # the first with Gelu


def export(module: nn.Module, example: Sequence[Tensor], free: Axes) -> tuple[ir.Model, Assumptions]:
    """The model holds only under the assumptions, which it does not check yet."""
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for own, axis in free if own == number} for number in range(len(example))
    )
    assumptions = Assumptions()
    with _quiet(), recording(assumptions):
        traced, inputs = Traced(module, assumptions).eval(), tuple(x.clone() for x in example)
        program = torch.export.export(traced, inputs, dynamic_shapes=(shapes,) if free else None)
        assert_valid_ids(program.graph_module)
        program = program.run_decompositions(dict(_decompositions()))
        _fx_passes.insert_type_promotion_nodes(program.graph_module)
        narrow_python_floats(program.graph)
        asserted = take_assertions(program.graph)
        with exact_constants():
            model = _core._exported_program_to_onnx_program(program, registry=_registry()).model
        enforce_assertions(model.graph, asserted)
        convert_version(model, OPSET, fallback=True)
        _fold(model)
        correct_kernels(model.graph)
    return model, assumptions


@functools.cache
def _registry() -> _registration.ONNXRegistry:
    registry = _registration.ONNXRegistry.from_torchlib(OPSET)
    for op, translation in TRANSLATIONS.items():
        registry.register_op(op, translation)
    return registry


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's own, for the ops that have no translation, and ours."""
    translated = set(_decomp.get_onnx_implemented_overloads(_registry()))
    return _decomp.create_onnx_friendly_decomposition_table(translated) | DECOMPOSITIONS


def _fold(model: ir.Model) -> None:
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)


def tidy(model: ir.Model) -> None:
    """The exporter's optimizer without its rewrite rules, which take quadratic time. Runtimes have their own."""
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
