"""Write a job's model as a pnnx graph, and run it again from the files."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from unjit.converter.errors import UnsupportedError
from unjit.converter.results import Level
from unjit.converter.targets.calls import as_outputs
from unjit.converter.targets.interface import Ran, RuntimeFailure, Target, Written
from unjit.converter.targets.job import Job, shapes_of, varying
from unjit.converter.targets.pnnx import files
from unjit.converter.targets.pnnx.builder import Builder
from unjit.converter.targets.pnnx.keeping import Keeper
from unjit.converter.targets.pnnx.running import Runner
from unjit.converter.targets.results import Ends, Port
from unjit.converter.values import dtype_name, error_line, plain, tensors
from unjit.converter.wording import listed
from unjit.passes.analysis.interpreter import Interpreter
from unjit.passes.ir.conditions import Wording
from unjit.passes.lower import lower_whole
from unjit.passes.pipeline import LEVELS, optimize
from unjit.passes.small.graph import Graph

# The other passes serve torch's kernels or a reader of Python, and would only hide layers here.
_PASSES = {"fold_constants", "drop_copies", "merge_duplicates", "drop_dead_ops", "merge_reshapes", "cancel_transposes"}
_PASSES |= {"fold_batch_norm", "fold_pads", "fuse_attention", "fuse_norms", "fuse_activations", "fuse_shuffles"}


def pnnx_target(level: Level = "fast", kept_modules: Collection[str] = ()) -> Target:
    """A size in which the user's calls differ stays open."""
    format = _Format(level, kept_modules)
    return Target(format.write, format)


class _Format:
    def __init__(self, level: Level, kept_modules: Collection[str]) -> None:
        self._level, self._kept_modules = level, kept_modules
        self._modules: dict[str, Callable[..., Any]] = {}

    def write(self, job: Job, folder: Path) -> Written:
        if job.ends != Ends() or job.precision == "int8":
            raise UnsupportedError("the pnnx target does not support --until, --fix, --image or int8")
        if job.state_count:
            raise UnsupportedError("a pnnx graph cannot keep state between calls", *job.state)
        samples = job.given_samples
        examples = list({shapes_of(sample.inputs): sample.inputs for sample in samples}.values())
        program = job.order.source.program()
        keeper = Keeper(program, self._kept_modules)
        skip = {rewrite.__name__ for rewrite in LEVELS[self._level]} - _PASSES
        if keeper.classes:  # these would move work across the edge of such a module
            skip |= {"fold_batch_norm", "fold_pads"}
        optimize(program, level=self._level, examples=list(map(job.filled, examples)), fixed_forms=True, skip=skip)

        def run(interpreter: Interpreter, inputs: Sequence[Tensor]) -> list[Any]:
            args, forward = job.filled(inputs), program.root.methods["forward"]
            results = interpreter.call(forward, dict(zip(forward.keywords, args, strict=False)))
            return [*results, *tensors([args[index] for index in job.written])]

        free = {axis: job.name_of(axis) for axis in varying(samples)}
        lowered = lower_whole(program, run, examples, free, keeper)
        builder = Builder(program, lowered)
        files.write(builder.graph(), folder)
        self._modules = {node.name: function for node, function in builder.kept.items()}
        inputs = [
            _port(name, column, [job.name_of((number, axis)) for axis in range(column[0].dim())])
            for number, (name, column) in enumerate(zip(job.input_names, zip(*examples, strict=True), strict=True))
        ]
        columns = zip(*(sample.outputs for sample in samples), strict=True)
        written = Written(inputs, list(map(_port, job.output_names, columns)))
        missing = sorted({*self._kept_modules} - keeper.classes)
        written.notes += [f"moduleop names {name}, but the model has no module of that class" for name in missing]
        _add_decisions(written, lowered)
        return written

    def require(self) -> None:
        """The graph runs in torch."""

    def write_script(self, folder: Path, written: Written) -> None:
        """model.py is the way to run it from Python."""

    def run(self, folder: Path, calls: Sequence[Sequence[Tensor]]) -> Ran:
        try:
            runner = Runner(files.read(folder / files.PARAM, folder / files.BIN), self._modules)
            started = time.perf_counter()
            outputs = [as_outputs(plain(runner(*call))) for call in calls]
        except Exception as error:  # whatever torch says of a node
            raise RuntimeFailure(f"the graph does not run: {error_line(error)}") from error
        return Ran(outputs, (time.perf_counter() - started) / len(calls))


def _port(name: str, examples: Sequence[Tensor], names: Sequence[str] = ()) -> Port:
    axes = [set(axis) for axis in zip(*(example.shape for example in examples), strict=False)]
    shape = [own.pop() if len(own) == 1 else names[axis] if names else "?" for axis, own in enumerate(axes)]
    is_fixed = shape == list(examples[0].shape)
    return Port(name, shape, dtype_name(examples[0].dtype), None if is_fixed else list(examples[0].shape))


def _add_decisions(written: Written, lowered: Graph) -> None:
    """Report the branches on sizes, since the graph holds only one side of each.

    A condition can be spelled out only if it reads nothing but input sizes.
    """
    wording, places = Wording(), []
    for guard in lowered.guards.decisions:
        if all(leaf.args[0] for leaf in guard.condition.leaves):
            written.conditions.append(wording.text(guard.condition))
        else:
            places.append(f"{guard.origin.op} in {guard.origin.module or 'forward'} branches as in the examples")
    written.formulas = wording.formulas
    if demands := list(dict.fromkeys([*written.conditions, *places])):
        written.duties.append(f"keep to sizes where {listed(demands, 4)}")
