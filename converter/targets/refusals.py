"""Say what stands in a target's way, and where that is in model.py."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.job import Job
from unjit.converter.values import typed_arguments
from unjit.converter.verify.lines import Lines
from unjit.passes.lower.mode import Mode
from unjit.passes.small.graph import Obstacle, Origin

_STATEMENTS = {
    ast.If: "a branch",
    ast.IfExp: "a branch",
    ast.Assert: "a branch",
    ast.For: "a loop",
    ast.While: "a loop",
}


class _Step(NamedTuple):
    op: str
    module: str
    method: str
    line: int | None


def refusal(job: Job, target: str, obstacles: Sequence[Obstacle]) -> UnsupportedError:
    """One line stands for each kind of obstacle."""
    kinds: dict[tuple[str, str], list[Obstacle]] = {}
    for obstacle in obstacles:
        kinds.setdefault((obstacle.origin.op, obstacle.case), []).append(obstacle)
    steps, lines = [] if job.order.as_pnnx else _Watcher(job).steps(), []  # `unjit pnnx` delivers no model.py
    for (op, case), (first, *others) in kinds.items():
        more = len({each.origin.module for each in others} - {first.origin.module})
        axes = job.axes_named([leaf.args[0] for leaf in first.free])
        reasons = [*[case] * bool(case), *[f"{job.words_for(axes)} would have to be fixed"] * bool(axes)]
        reasons = reasons or ["unjit cannot express it in this target"]
        place = op if op.startswith("input ") else f"{op} in {_place(first.origin, steps)}"
        lines.append(place + f" and {more} more" * bool(more) + f": {'; '.join(reasons)}")
    if any(line.endswith("would have to be fixed") for line in lines):
        lines.append("An axis is fixed if it is the same in all the calls that you give.")
    return UnsupportedError(f"the model uses what unjit cannot write for {target}", *lines)


def modules_before(job: Job, obstacles: Sequence[Obstacle]) -> list[str]:
    """Candidates for `--until`: the modules that finish before the first obstacle, latest first.

    The list starts at the last such module that has weights.
    """
    watcher = _Watcher(job)
    steps, once = watcher.steps(), set(job.modules_called_once())
    places = [_step_of(obstacle.origin, steps) for obstacle in obstacles]
    first = next((at for at, step in enumerate(steps) if any(step is place for place in places)), len(steps))
    ended = [(path, has_weights) for path, has_weights, at in watcher.ended if at <= first and path in once]
    last = max((at for at, (_, has_weights) in enumerate(ended) if has_weights), default=len(ended))
    return [path for path, _ in reversed(ended[: last + 1])]


def _place(origin: Origin, steps: Sequence[_Step]) -> str:
    step = _step_of(origin, steps)
    where = f"{step.method}, line {step.line} of model.py" if step else ""
    return f"{origin.module} ({where})" if origin.module and where else origin.module or where or "forward"


def _step_of(origin: Origin, steps: Sequence[_Step]) -> _Step | None:
    """model.py went through other passes than the target, so the op may be missing or have another name there."""
    own = [at for at, step in enumerate(steps) if (step.op, step.module) == origin[:2]]
    if own and origin.op not in _STATEMENTS.values():
        return steps[own[min(origin.turn, len(own) - 1)]]
    before = _step_of(origin.after, steps) if origin.after and origin.after.op != "forward" else None
    later = steps[next((at for at, step in enumerate(steps) if step is before), 0) :]
    inside = [step for step in later if step.module == origin.module] or later
    if origin.op in _STATEMENTS.values():  # the last op may belong to the statement's condition
        alike = [steps[at] for at in own if before and steps[at].line == before.line]
        inside = [*alike, *(step for step in inside if step.op == origin.op), *inside]
    elif "::" in origin.op and not origin.op.startswith("prim::"):
        inside = [step for step in inside if step is not before and "::" in step.op] or inside
    return next(iter(inside), None)


class _Watcher(Lines):
    """Runs model.py on the first example, and notes each op, branch and loop."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._modules = job, [""]
        self._steps: list[_Step] = []
        self.ended: list[tuple[str, bool, int]] = []  # each module, whether it has weights, and the steps by then
        nodes = ast.walk(ast.parse((job.folder / "model.py").read_bytes()))
        self._statements = {node.lineno: _STATEMENTS[type(node)] for node in nodes if type(node) in _STATEMENTS}  # type: ignore[attr-defined]

    def steps(self) -> list[_Step]:
        model = self.load(self._job.folder)
        for path, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self._modules.append(path))
            module.register_forward_hook(lambda module, *_: self._end(module))
        # In inference mode, ops such as `linear` arrive whole. What ran before an error is still of use.
        with torch.inference_mode(), torch.random.fork_rng(devices=[]), suppress(RuntimeError):
            args = self._job.filled(x.clone() for x in self._job.samples[0].inputs)
            with _Noting(self):
                model(*typed_arguments(model.forward, args))
        return self._steps

    def _end(self, module: torch.nn.Module) -> None:
        self.ended.append((self._modules.pop(), any(True for _ in module.parameters()), len(self._steps)))

    def at(self, line: int) -> None:
        super().at(line)
        self.note(self._statements.get(line, ""))

    def note(self, op: str) -> None:
        if self.line:
            self._steps.append(_Step(op, self._modules[-1], self.method, self.line))


class _Noting(Mode):
    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watcher.note(op._schema.name)
        return op(*args, **kwargs or {})
