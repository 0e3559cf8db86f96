"""Compare a model, or the one in a folder, with recorded calls."""

from __future__ import annotations

import ast
import importlib
import math
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unjit.converter.sources.loaded import Loaded
from unjit.converter.values import (
    Call,
    describe,
    error_line,
    plain,
)
from unjit.converter.verify.comparison import (
    Comparison,
    Tolerance,
)
from unjit.converter.verify.observing import Observation, Recording, Subject

MODEL_MODULE = "unjit_model"  # the name under which model.py runs
LOAD_FAILURE = "model.py does not load"
_MOST_DRIFT = 0.05  # of a channel's magnitude


def judge(subject: Subject, recording: Recording, tolerance: Tolerance | None) -> Comparison:
    """Make the recorded calls, up to the first at which the model does something else."""
    comparison = Comparison(tolerance)
    for number, (call, expected) in enumerate(recording, 1):
        got = subject.run(call, expected)
        if got.raised is None and expected.raised is None:
            comparison.compare(got.result, expected.result, "result")
            if not comparison.differences and expected.views not in (None, got.views):
                comparison.differences.append("the result shares memory with an input in only one of the two models")
        elif not (got.raised and expected.raised and got.raised.endswith(expected.raised.partition(": ")[2])):
            ours, theirs = (f"raises {seen.raised}" if seen.raised else "returns" for seen in (got, expected))
            comparison.differences.append(f"the model {ours}, where the source {theirs}")
        if expected.inner and not comparison.differences:
            _left_to_itself(subject, call, expected, comparison)
        for index in sorted({*got.written, *expected.written}):
            ours, theirs = (seen.written.get(index, plain(call.args[index])) for seen in (got, expected))
            comparison.compare(ours, theirs, f"after the call, argument {index + 1}")
        for path, value in expected.state.items():
            comparison.compare(subject.attribute(path), value, f"after the call, self.{path}")
        for path in sorted(got.state.keys() - expected.state.keys()):
            # A trace may write to a graph constant, which is not an attribute of the source. Later results check it.
            if path in expected.attributes or path not in subject.unsaved:
                comparison.differences.append(f"the model changes self.{path}, and the source does not")
        if comparison.differences:
            place = f"call {number}, {call.method}{describe(call.args)}"
            comparison.differences = [f"{place}: {difference}" for difference in comparison.differences]
            break
    return comparison


def _left_to_itself(subject: Subject, call: Call, expected: Observation, comparison: Comparison) -> None:
    """Repeat the call without `Steering`, which could hide a small missing op. The result must still be close."""
    free = Comparison(Tolerance(_MOST_DRIFT)).compare(
        subject.run(call, replace(expected, inner=[])).result, expected.result, "end to end, result"
    )
    comparison.drift = max(comparison.drift, free.error)
    if not expected.rounds or free.error == math.inf:
        comparison.differences += free.differences


def load_model(folder: Path, code: ast.Module | None = None, **names: Any) -> nn.Module:
    """Run model.py, or other code in its place that may use these names, without leaving a cache in its folder."""
    path = folder.resolve() / "model.py"
    sys.modules[MODEL_MODULE] = module = types.ModuleType(MODEL_MODULE)
    vars(module).update(names, __file__=str(path), __package__=MODEL_MODULE, __path__=[str(path.parent)])
    with _fresh_imports(path.parent) as helpers, torch.random.fork_rng(devices=[]):
        exec(compile(code or path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        model: nn.Module = module.load()
    vars(module)["__helpers__"] = helpers
    return model


@contextmanager
def _fresh_imports(folder: Path) -> Iterator[list[Path]]:
    """model.py may import other files of its folder. They are read as they are now, and listed afterwards."""
    local = {
        path.stem for path in folder.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))
    } - sys.stdlib_module_names

    def is_local(name: str) -> bool:
        return name.partition(".")[0] in local or name.startswith(f"{MODEL_MODULE}.")

    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if is_local(name)}
    helpers: list[Path] = []
    before = sys.path, sys.dont_write_bytecode
    sys.path, sys.dont_write_bytecode = [str(folder), *sys.path], True
    importlib.invalidate_caches()
    try:
        yield helpers
    finally:
        sys.path, sys.dont_write_bytecode = before
        files = (getattr(sys.modules.pop(name), "__file__", None) for name in list(sys.modules) if is_local(name))
        helpers += sorted(Path(file) for file in files if file)
        sys.modules.update(hidden)


def judge_folder(
    folder: Path, recording: Recording, tolerance: Tolerance | None, load: Callable[[Path], nn.Module] = load_model
) -> Comparison:
    try:
        subject = Subject(Loaded(load(folder)))
    except Exception as error:
        return Comparison(tolerance, [f"{LOAD_FAILURE}: {error_line(error)}"])
    return judge(subject, recording, tolerance)
