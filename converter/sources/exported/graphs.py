"""Translate the nodes of an exported program into ops."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from unjit.converter.sources.exported.builder import Builder, Calls, type_of
from unjit.converter.sources.exported.file import Flow, Named, Step, size_in_file
from unjit.converter.sources.exported.kernels import as_in_a_trace, takes
from unjit.converter.sources.files import touches_files
from unjit.passes.ir import Arg, Attribute, Value
from unjit.passes.ir.schemas import bind, schema_of
from unjit.passes.ir.traits import base_of
from unjit.passes.ir.types import ANY, BOOL, INT, TENSOR, Type, list_of

_IGNORED = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range_for_size", "aten::sym_constrain_range")
_NEVER_FAILS = re.compile(r"expression u\d+ (>= 0|<= 922\d{16}) on")
_READS = {"int": "aten::Int.Tensor", "float": "aten::Float.Tensor", "bool": "aten::Bool.Tensor"}
Body = Callable[..., list[Arg]]


class Translator:
    def __init__(self, b: Builder, calls_of: Callable[[str], Calls | None]) -> None:
        """`calls_of` reads a node's stack of modules."""
        self.b, self._calls_of = b, calls_of
        self.shapes: dict[Value, tuple[Any, ...]] = {}  # these two are for the `Outliner`
        self.symbols: dict[Value, str] = {}
        self.obstacles: list[tuple[str, Calls]] = []

    def flow(self, flow: Flow, *inputs: Arg) -> list[Arg]:
        """Append a graph's ops, and return its results."""
        return _Reading(self, flow, inputs).results()

    def calls_for(self, step: Step, around: Calls) -> Calls | None:
        calls = self._calls_of(step.stack)
        return calls if calls is None or list(calls.items())[: len(around)] == list(around.items()) else around


class _Reading:
    """torch computes each size once, wherever it is first needed. Here each module that needs it does."""

    def __init__(self, translator: Translator, flow: Flow, inputs: Sequence[Arg]) -> None:
        self.translator, self.b, self.flow = translator, translator.b, flow
        self.values: dict[str, Arg] = {}
        self._postponed: dict[str, Step] = {}
        self._computed: dict[Any, Arg] = {}
        self._read = {name for step in flow.steps for _, arg in step.args for name in _names(arg)} | {
            *_names(flow.outputs)
        }
        self._bind(flow.inputs, inputs)

    def results(self) -> list[Arg]:
        b, around = self.b, self.b.calls
        for step in self.flow.steps:
            if "::" not in step.target and isinstance(step.outputs[0], Named):
                self._postponed[step.outputs[0].name] = step
                continue
            calls = self.translator.calls_for(step, around)
            is_a_check = calls is None and "assert" in step.target  # which stays with the op that it follows
            b.calls = b.calls if is_a_check else calls or around
            try:
                results = self._step(step)
            except NotImplementedError as obstacle:
                self.translator.obstacles.append((str(obstacle), b.calls))
                results = self._placeholders(step.outputs)
            self._bind(step.outputs, results)
        b.calls = around
        return list(map(self._argument, self.flow.outputs))

    def _placeholders(self, target: Any) -> Any:
        if isinstance(target, list):
            return list(map(self._placeholders, target))
        return self.b.add("prim::Uninitialized", {}, [Type(target.kind) if isinstance(target, Named) else ANY]).result

    def _bind(self, target: Any, value: Any) -> None:
        if isinstance(target, list):
            for pair in zip(target, value, strict=True):
                self._bind(*pair)
        elif isinstance(target, Named):
            self.values[target.name] = self._described(value, target.name)

    def _described(self, value: Arg, name: str) -> Arg:
        meta = self.flow.values.get(name)
        if isinstance(value, Value) and meta and "sizes" in meta:
            self.translator.shapes.setdefault(value, tuple(map(size_in_file, meta["sizes"])))
            value.rank = len(meta["sizes"]) if value.rank is None else value.rank
        elif isinstance(value, Value) and meta and "as_expr" in meta:
            self.translator.symbols[value] = size_in_file(meta)
        return value

    def _argument(self, arg: Any) -> Arg:
        if isinstance(arg, Flow):
            return functools.partial(self.translator.flow, arg)
        if not isinstance(arg, Named):
            return tuple(map(self._argument, arg)) if isinstance(arg, list) else arg
        if (step := self._postponed.get(arg.name)) is None:
            return self.values[arg.name]
        if (key := (arg.name, *self.b.calls.values())) not in self._computed:
            number = self.b.number(step.target, *(self._argument(operand) for _, operand in step.args))
            self._computed[key] = self._described(number, arg.name)
        return self._computed[key]

    def _step(self, step: Step) -> Sequence[Any]:
        kind, b = step.target, self.b
        if kind in _IGNORED or (kind == "aten::_assert_scalar" and _NEVER_FAILS.search(step.args[1][1])):
            return [None] * len(step.outputs)
        args = [self._argument(arg) for _, arg in step.args]
        if kind.startswith("higher_order::"):
            if (rule := _ON_GRAPHS.get(kind.partition("::")[2])) is None:
                raise NotImplementedError(kind)
            results = rule(b, *args)
            return (
                [results] if len(step.outputs) == 1 and type(step.outputs[0]) is list else results[: len(step.outputs)]
            )
        if kind == "aten::_assert_scalar":
            b.require(args[0], args[1], "RuntimeError")
            return [None] * len(step.outputs)
        if kind in ("aten::item", "aten::_local_scalar_dense") and isinstance(number := step.outputs[0], Named):
            return [b.op(_READS[number.kind], args[0], type=Type(number.kind))]
        is_unchanged = kind == "aten::detach_" or (kind == "aten::copy_" and _is_written_back(*args[:2]))
        return args[: len(step.outputs)] if is_unchanged else self._kernel(step, args)

    def _kernel(self, step: Step, args: list[Arg]) -> Sequence[Any]:
        given = dict(zip((name for name, _ in step.args), args, strict=True))
        if touches_files(base_of(step.target)):
            raise NotImplementedError(f"{step.target}, which reads or writes a file,")
        if schema_of(step.target) is None or not takes(step.target, given):
            raise NotImplementedError(f"{step.target}, which this torch does not have in that form,")
        only_first = self._read.isdisjoint(_names(step.outputs[1:]))
        kind, named = as_in_a_trace(self.b, step.target, given, needs_only_the_first=only_first)
        returns = schema_of(kind).returns  # type: ignore[union-attr]
        types = [list_of(TENSOR) if isinstance(x, list) else Type(getattr(x, "kind", "Tensor")) for x in step.outputs]
        results: list[Any] = list(self.b.add(kind, named, (types + [TENSOR] * len(returns))[: len(returns)]).results)
        for at, target in enumerate(step.outputs):
            if isinstance(target, list):
                results[at] = self.b.add("prim::Unpack", {"self": results[at]}, [TENSOR] * len(target)).results
        return (results + [None] * len(step.outputs))[: len(step.outputs)]


def _names(arg: Any) -> list[str]:
    return [arg.name] if isinstance(arg, Named) else [n for x in arg for n in _names(x)] if type(arg) is list else []


def _is_written_back(target: Arg, source: Arg) -> bool:
    """`self.count += 1` is saved as an `add_`, and a copy of its result onto itself."""
    while isinstance(source, Value) and source.op and base_of(source.op.kind).endswith("_"):
        source = next(iter(source.op.args.values()))
    return isinstance(target, Attribute) and source is target


def _truth(b: Builder, condition: Arg) -> Arg:
    return b.op("aten::Bool.Tensor", condition, type=BOOL) if type_of(condition) == TENSOR else condition


def _cond(b: Builder, condition: Arg, then: Body, otherwise: Body, args: Sequence[Arg]) -> Sequence[Arg]:
    return b.either(_truth(b, condition), [lambda: then(*args), lambda: otherwise(*args)])


def _loop(b: Builder, trips: Arg, first: Arg, carried: Sequence[Arg], turn: Body) -> list[Value]:
    types = list(map(type_of, carried))
    loop = b.add("prim::Loop", {"trips": trips, "condition": first, "carried": tuple(carried)}, types)
    with b.inside(loop) as block:
        block.results = turn(*(block.add_param(type) for type in (INT, *types)))
    return loop.results


def _while(b: Builder, test: Body, body: Body, carried: Sequence[Arg], others: Sequence[Arg]) -> Sequence[Arg]:
    def turn(_: Arg, *state: Arg) -> list[Arg]:
        results = body(*state, *others)
        return [_truth(b, test(*results, *others)[0]), *results]

    return _loop(b, None, _truth(b, test(*carried, *others)[0]), carried, turn)


def _scan(b: Builder, body: Body, carried: Sequence[Arg], rows: Sequence[Arg], others: Sequence[Arg]) -> Sequence[Arg]:
    count = len(body.args[0].outputs) - len(carried)  # type: ignore[attr-defined]
    columns = [b.add("prim::ListConstruct", {"items": ()}, [list_of(TENSOR)]).result for _ in range(count)]

    def turn(index: Arg, *state: Arg) -> list[Arg]:
        results = body(*state, *(b.op("aten::select.int", x, 0, index) for x in rows), *others)
        for column, result in zip(columns, results[len(state) :], strict=True):
            b.add("aten::append.t", bind("aten::append.t", column, result), [column.type])
        return [True, *results[: len(state)]]

    last = _loop(b, b.op("aten::size.int", rows[0], 0, type=INT), True, carried, turn)
    return [*last, *(b.op("aten::stack", column) for column in columns)]


def _autocast(_b: Builder, device: str, _dtype: Arg, is_on: bool, _cache: Arg, body: Body, *args: Arg) -> Sequence[Arg]:
    if is_on:
        raise NotImplementedError(f"autocast on the {device}")
    return body(*args)


_ON_GRAPHS: dict[str, Callable[..., Sequence[Arg]]] = {
    "cond": _cond,
    "while_loop": _while,
    "scan": _scan,
    "map_impl": lambda b, body, rows, others: _scan(b, body, (), rows, others),
    "wrap_with_set_grad_enabled": lambda _b, _is_on, body, *args: body(*args),
    "wrap_with_autocast": _autocast,
    "invoke_subgraph": lambda _b, body, _name, *args: body(*args),
}
