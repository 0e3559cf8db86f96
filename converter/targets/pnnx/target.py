"""Write a job's model as a pnnx graph, and run it again from the files."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unjit.converter.errors import UnsupportedError
from unjit.converter.results import Level
from unjit.converter.targets.interface import Ran, RuntimeFailure, Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.pnnx import files
from unjit.converter.targets.pnnx.lowering import Lowering
from unjit.converter.targets.pnnx.running import Runner
from unjit.converter.targets.results import Port
from unjit.converter.values import error_line, map_tensors
from unjit.passes.pipeline import LEVELS, optimize

# The other passes serve torch's kernels or a reader of Python, and would only hide layers here.
_PASSES = {"fold_constants", "drop_copies", "merge_duplicates", "drop_dead_ops", "merge_reshapes", "cancel_transposes"}
_PASSES |= {"fold_batch_norm", "fold_pads", "fuse_attention", "fuse_norms", "fuse_activations", "fuse_shuffles"}


def pnnx_target(level: Level = "fast", kept_modules: Collection[str] = (), *, free_sizes: bool = False) -> Target:
    """With `free_sizes`, a size in which the recorded calls differ stays open. Otherwise the first call fixes all."""
    format = _Format(level, kept_modules, free_sizes)
    return Target(format.write, format)


class _Format:
    def __init__(self, level: Level, kept_modules: Collection[str], free_sizes: bool) -> None:
        self._level, self._kept_modules, self._free_sizes = level, kept_modules, free_sizes
        self._modules: dict[str, Callable[..., Any]] = {}

    def write(self, job: Job, folder: Path) -> Written:
        if job.state_count:
            raise UnsupportedError("a pnnx graph cannot keep state between calls", *job.module.state)
        by_size = {tuple(tensor.shape for tensor in sample.inputs): sample.inputs for sample in job.samples}
        samples = list(by_size.values())[: None if self._free_sizes else 1]
        calls = [_filled(job.arguments, inputs) for inputs in samples]
        assert job.program
        program = job.program()
        lowering = Lowering(program, self._kept_modules)
        skip = {rewrite.__name__ for rewrite in LEVELS[self._level]} - _PASSES
        if lowering.kept_classes:  # these would move work across the edge of such a module
            skip |= {"fold_batch_norm", "fold_pads"}
        optimize(program, level=self._level, examples=calls, fixed_forms=True, skip=skip)
        graph = lowering.lower(calls, job.module.written)
        self._modules = {node.name: run for node, run in lowering.modules.items()}
        files.write(graph, folder)
        inputs, outputs = job.ports()
        for ports, tensors in ((inputs, samples), (outputs, [s.outputs for s in job.samples] * self._free_sizes)):
            for port, column in zip(ports, zip(*tensors, strict=True), strict=False):
                _free(port, column)
        missing = sorted({*self._kept_modules} - lowering.kept_classes)
        return Written(inputs, outputs, [f"moduleop names {name}, which is no module's class" for name in missing])

    def require(self) -> None:
        """The graph runs in torch."""

    def write_script(self, folder: Path, written: Written) -> None:
        """model.py is the way to run it from Python."""

    def run(self, folder: Path, calls: Sequence[Sequence[Tensor]]) -> Ran:
        try:
            runner = Runner(files.read(folder / files.PARAM, folder / files.BIN), self._modules)
            started = time.perf_counter()
            outputs = [_flat(runner(*call)) for call in calls]
        except Exception as error:  # whatever torch says of a node
            raise RuntimeFailure(f"the graph does not run: {error_line(error)}") from error
        return Ran(outputs, (time.perf_counter() - started) / len(calls))


def _filled(arguments: tuple[Any, ...], inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    given = iter(inputs)
    return map_tensors(lambda _: next(given), arguments)


def _free(port: Port, examples: Sequence[Tensor]) -> None:
    axes = [set(axis) for axis in zip(*(example.shape for example in examples), strict=False)]
    if any(len(sizes) > 1 for sizes in axes):
        port.example, port.shape = list(examples[0].shape), [sizes.pop() if len(sizes) == 1 else "?" for sizes in axes]


def _flat(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list | dict):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _flat(item)]
    return [value] if isinstance(value, Tensor) else [torch.full((), value)] if isinstance(value, int | float) else []
