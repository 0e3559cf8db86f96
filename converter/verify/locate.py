"""Find the first submodule whose output in a generated model differs from the expected one."""

from __future__ import annotations

import inspect
import math
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unjit.converter.results import Fault, LayerError
from unjit.converter.sources.loaded import Loaded
from unjit.converter.values import describe, error_line, plain
from unjit.converter.verify.comparison import Comparison, Tolerance
from unjit.converter.verify.lines import Lines
from unjit.converter.verify.observing import Recording, Subject

_LEAD_IN = 2  # layers that the table shows before the fault
_TABLE = 10


@dataclass
class _Event:
    """A module is entered with, or returns, a value."""

    path: str
    module: nn.Module
    entering: bool
    value: Any
    line: int | None  # of the call, in model.py
    caller: str  # the path of the module that made the call


# What the value of an event should be, or `_UNKNOWN`. The number counts the earlier events of that kind and module.
Oracle = Callable[[_Event, int], Any]
_UNKNOWN = object()


def locate_by_twin(folder: Path, twin: Path, recording: Recording, tolerance: Tolerance | None) -> Fault | None:
    """Compare with a conversion that agrees with the source, module by module. Errors add up along the way."""
    expected: dict[tuple[str, bool, int], Any] = {}

    def note(event: _Event, turn: int) -> None:
        expected[event.path, event.entering, turn] = plain(event.value)

    theirs = _Watched(twin, note)
    search = _Search(folder, lambda event, turn: expected.get((event.path, event.entering, turn), _UNKNOWN), tolerance)
    for call, _ in recording:
        expected.clear()
        twin_raises = theirs.run(call) is not None
        if fault := search.run(call, may_raise=twin_raises):
            return fault
    return None


def locate_by_parts(folder: Path, source: Loaded, recording: Recording, tolerance: Tolerance | None) -> Fault | None:
    """Give each module's input to the source's module of the same path. Each error is that module's own.

    Tracing changes signatures, so only modules that take one tensor and return one tensor can be compared.
    """
    parts = dict(source.model.named_modules())
    inputs: dict[str, Any] = {}

    def ask(event: _Event, _turn: int) -> Any:
        if event.entering:
            inputs[event.path] = plain(event.value), torch.get_rng_state()
            return _UNKNOWN
        (args, kwargs), seed = inputs[event.path]
        part = parts.get(event.path)
        if not event.path or part is None or hasattr(part, "forward1") or kwargs or len(args) != 1:
            return _UNKNOWN
        try:
            with source.context(), torch.random.fork_rng(devices=[]):
                torch.set_rng_state(seed)
                answer = part(*args)
        except Exception:  # the source's module has a different signature
            return _UNKNOWN
        return answer if isinstance(answer, Tensor) and isinstance(event.value, Tensor) else _UNKNOWN

    search = _Search(folder, ask, tolerance)
    return next(filter(None, (search.run(call, may_raise=bool(seen.raised)) for call, seen in recording)), None)


class _Watched:
    """A generated model that reports its modules' events."""

    def __init__(self, folder: Path, listen: Callable[[_Event, int], None]) -> None:
        self.file = str((folder / "model.py").resolve())
        self._lines = Lines()
        self.subject = Subject(Loaded(self._lines.load(folder)))
        self.modules = dict(self.subject.model.named_modules())
        self.stack: list[str] = []
        self._listen = listen
        self._turns: Counter[tuple[str, bool]] = Counter()
        for path, module in self.modules.items():
            self._hook(path, module)

    def run(self, call: Any) -> Exception | None:
        self._turns.clear()
        self.stack.clear()
        self.subject.run(call)
        return self.subject.error

    def _hook(self, path: str, module: nn.Module) -> None:
        def enter(_module: nn.Module, args: Any, kwargs: Any) -> None:
            self._report(path, True, (args, kwargs))
            self.stack.append(path)

        def leave(_module: nn.Module, _args: Any, result: Any) -> None:
            self.stack.pop()
            self._report(path, False, result)

        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave)

    def _report(self, path: str, entering: bool, value: Any) -> None:
        line, caller = self._lines.line, self.stack[-1] if self.stack else ""
        self._listen(_Event(path, self.modules[path], entering, value, line, caller), self._turns[path, entering])
        self._turns[path, entering] += 1


class _Search:
    def __init__(self, folder: Path, oracle: Oracle, tolerance: Tolerance | None) -> None:
        self._oracle = oracle
        self._tolerance = tolerance
        self._model = _Watched(folder, self._examine)
        self._fault: Fault | None = None
        self._layers: list[LayerError] = []

    def run(self, call: Any, *, may_raise: bool) -> Fault | None:
        self._layers = []
        error = self._model.run(call)
        if self._fault is None and error and not may_raise:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self._model.file]
            self._blame(["", *self._model.stack][-1], lines[-1] if lines else None, f"it raises {error_line(error)}")
        if self._fault:
            self._fault.layers = _thinned(self._layers)
        return self._fault

    def _examine(self, event: _Event, turn: int) -> None:
        expected = self._oracle(event, turn)
        if expected is _UNKNOWN or (event.entering and self._fault):
            return
        got = plain(event.value)
        if event.entering:  # as one list, since an edit may well pass an argument by name
            got, expected = ([*args, *kwargs.values()] for args, kwargs in (got, expected))
            if len(got) == len(expected) == 1:
                got, expected = got[0], expected[0]
        if event.path and _structure(got) != _structure(expected):
            return  # passes change the signatures of submodules
        where = f"what it passes to {event.path}: input" if event.entering else "output"
        comparison = Comparison(self._tolerance).compare(got, expected, where)
        if comparison.differences and not self._fault:
            if event.entering:
                self._blame(event.caller, event.line, comparison.differences[0])
            else:
                self._blame(event.path, self._own_line(event.module) or event.line, comparison.differences[0])
        if not event.entering:
            error = math.inf if describe(got) != describe(expected) and comparison.differences else comparison.error
            self._layers.append(LayerError(event.path, event.line or self._own_line(event.module), error))

    def _blame(self, path: str, line: int | None, difference: str) -> None:
        self._fault = Fault(path, type(self._model.modules[path]).__name__, line, difference, [])
        self._layers = self._layers[-_LEAD_IN:]

    def _own_line(self, module: nn.Module) -> int | None:
        """The line of the module's `forward` in model.py, or None. The fault is there, since its children agreed."""
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return code.co_firstlineno if code and code.co_filename == self._model.file else None


def _structure(value: Any) -> int | None:
    return len(value) if isinstance(value, tuple | list) else None


def _thinned(layers: list[LayerError]) -> list[LayerError]:
    """The layers around the fault, then evenly spaced later ones, ending with the last."""
    head, tail = layers[: _TABLE // 2], layers[_TABLE // 2 :]
    return head + tail[:: -max(1, math.ceil(len(tail) / (_TABLE // 2)))][::-1]
