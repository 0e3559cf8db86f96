"""Run an exported program's nodes as they stand. `torch.export.load` would run code of the file to load it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unjit.converter.sources.exported.file import Flow, Named, ProgramFile, Step
from unjit.converter.sources.files import touches_files
from unjit.converter.sources.loaded import Loaded

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift"
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("trunc", "floor", "ceil")},
    **dict.fromkeys(("sym_sqrt", "_sym_sqrt"), math.sqrt),
    "sym_int": int,
    "sym_float": float,
    "sym_not": operator.not_,
    "sym_max": torch.sym_max,
    "sym_min": torch.sym_min,
    "sym_ite": torch.sym_ite,
}


def _while(test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    while test(*carried, *others)[0]:
        carried = body(*carried, *others)
    return carried


def _scan(body: Any, carried: Sequence[Any], rows: Sequence[Tensor], others: Sequence[Any]) -> Sequence[Any]:
    turns = []
    for row in zip(*rows, strict=True):
        results = body(*carried, *row, *others)
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    return [*carried, *(torch.stack(column) for column in zip(*turns, strict=True))]


def _autocast(device: str, dtype: torch.dtype, is_on: bool, _: Any, body: Any, *args: Any) -> Sequence[Any]:
    with torch.autocast("cpu", dtype, enabled=is_on and device == "cpu"):
        return body(*args)


_ON_GRAPHS: dict[str, Callable[..., Sequence[Any]]] = {
    "cond": lambda condition, then, otherwise, args: (then if condition else otherwise)(*args),
    "while_loop": _while,
    "scan": _scan,
    "map_impl": lambda body, rows, others: _scan(body, [], rows, others),
    "wrap_with_set_grad_enabled": lambda _, body, *args: body(*args),
    "wrap_with_autocast": _autocast,
    "invoke_subgraph": lambda body, _, *args: body(*args),
}


def _names_in(value: Any) -> list[str]:
    if isinstance(value, Named):
        return [value.name]
    return [name for item in value for name in _names_in(item)] if type(value) in (list, tuple) else []


def _bind(target: Any, value: Any, values: dict[str, Any]) -> None:
    if isinstance(target, Named):
        values[target.name] = value
    elif isinstance(target, list):
        for pair in zip(target, value, strict=True):
            _bind(*pair, values)


def _run_flow(flow: Flow, *inputs: Any) -> list[Any]:
    def read(arg: Any) -> Any:
        if isinstance(arg, Flow):
            return functools.partial(_run_flow, arg)
        return values[arg.name] if isinstance(arg, Named) else list(map(read, arg)) if isinstance(arg, list) else arg

    values: dict[str, Any] = {}
    _bind(flow.inputs, inputs, values)
    reads = [*(_names_in([arg for _, arg in step.args]) for step in flow.steps), _names_in(flow.outputs)]
    last_reads = {name: at for at, names in enumerate(reads) for name in names}
    for at, step in enumerate(flow.steps):
        try:
            _bind(step.outputs, _results(step, [(name, read(arg)) for name, arg in step.args]), values)
        except Exception as error:
            vars(error).setdefault("step", step)
            raise
        for name in {name for name in reads[at] if last_reads[name] == at}:
            del values[name]
    return read(flow.outputs)


def _results(step: Step, args: list[tuple[str, Any]]) -> Sequence[Any]:
    space, _, name = step.target.rpartition("::")
    if space in ("", "higher_order"):
        values = [value for _, value in args]
        results = _ON_GRAPHS[name](*values) if space else [_ON_NUMBERS[name](*values)]
        return (
            [results] if len(step.outputs) == 1 and isinstance(step.outputs[0], list) else results[: len(step.outputs)]
        )
    base, _, overload = name.partition(".")
    if touches_files(f"{space}::{base}"):
        raise ValueError(f"it reads or writes files, with {step.target}")
    if base == "_assert_tensor_metadata":  # which may name another device
        x, dtype = args[0][1], dict(args).get("dtype")
        if dtype not in (None, x.dtype):
            raise ValueError(f"it was exported for {dtype} here, not for {x.dtype}")
        return []
    op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
    given = dict(args)
    positional = []
    for formal in op._schema.arguments:
        if formal.kwarg_only or formal.name not in given:
            break
        positional.append(given.pop(formal.name))
    result = op(*positional, **given)
    return [] if not step.outputs else result if len(op._schema.returns) > 1 else [result]


def flat_inputs(file: ProgramFile, args: Sequence[Any], conditions: Sequence[str]) -> list[Any]:
    """Raises a ValueError unless the program takes the arguments."""
    if len(args) != len(file.arguments.parts):
        raise ValueError(f"it takes {len(file.arguments.parts)} arguments")
    pairs = zip(file.arguments.parts.items(), args, strict=True)
    inputs = [leaf for (name, nest), arg in pairs for leaf in nest.flattened(arg, name)]
    for name, given, wanted in zip(file.sizes.names, inputs, file.inputs, strict=True):
        if not isinstance(wanted, Named) and (isinstance(given, Tensor) or given != wanted):
            raise ValueError(f"it was exported only for {name}={wanted!r}")
    file.sizes.require(inputs, conditions)
    return inputs


class RunningProgram(nn.Module):
    """Its modules only hold the stored tensors, at the paths that they had."""

    def __init__(self, file: ProgramFile, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._program = lambda: (file, tensors)  # out of the sight of those who watch its attributes
        for name, stored in file.stored.items():
            owner: nn.Module = self
            *parents, last = stored.path.split(".")
            for parent in parents:
                owner = owner._modules.setdefault(parent, nn.Module())  # type: ignore[assignment]
            if stored.role != "constant":
                owner._buffers[last] = tensors[name]

    def forward(self, *args: Any) -> Any:
        file, tensors = self._program()
        given = iter(flat_inputs(file, args, file.sizes.conditions))
        inputs = [
            tensors[x.name] if isinstance(x, Named) and x.name in tensors else next(given) for x in file.graph.inputs
        ]
        values: dict[str, Any] = {}
        _bind(file.graph.inputs, inputs, values)
        wanted = file.graph._replace(outputs=[file.results, [value for value, _ in file.changes]])
        results, changed = _run_flow(wanted, *inputs)
        for value, (_, name) in zip(changed, file.changes, strict=True):
            values[name].copy_(value)
        return file.result.filled(iter(results))


def load_program(file: ProgramFile, tensors: dict[str, Tensor]) -> Loaded:
    return Loaded(RunningProgram(file, tensors))
