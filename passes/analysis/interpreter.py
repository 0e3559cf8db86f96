"""Run the IR on real values, to watch an example go through it or to compute a constant."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from unjit.passes.analysis import lstm_sizes, standard_layers
from unjit.passes.analysis.effects import GUARD, LAYOUT, SMALL, Effects
from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Value, builtins, is_literal, traits
from unjit.passes.ir.schemas import arguments_of, encode_enum, kernel_of
from unjit.passes.ir.sizes import kind_of
from unjit.passes.ir.types import Instance, Member, Type

Watcher = Callable[[Value, Any], None]


class CannotRunError(Exception):
    """The op is valid, but this interpreter does not know it."""


def run(method: Method, args: Sequence[Any], effects: Effects, watch: Watcher | None = None) -> list[Any]:
    """The method's results. The arguments, the program's tensors and the random state stay as they were."""
    given = dict(zip(method.keywords, args, strict=False))
    interpreter = Interpreter(effects, watch)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        written = effects.is_written(tuple(method.body.params))
        return interpreter.call(method, copy.deepcopy(given) if written else given)


def call_kernel(kind: str, args: Mapping[str, Any]) -> Any:
    """Call an op that has a schema, with real values for its arguments."""
    if kind.startswith("aten::lstm") and "batch_first" in args:
        lstm_sizes.check_lstm(*(args[name] for name in lstm_sizes.ARGUMENTS))
    positional, keywords = _signature(kind)
    given = [*(args[name] for name in positional), *args.get("rest", ())]
    if not traits.is_dispatched(kind):
        if function := builtins.python_for(kind):
            return function(*given, *(args[name] for name in keywords))
        written = (args[name] for name in traits.written_arguments(kind))
        if builtins.is_generic(kind) or any(isinstance(arg, (list, dict)) for arg in written):
            raise CannotRunError(kind)
        given = [encode_enum(arg) for arg in given]
    return kernel_of(kind)(*given, **{name: args[name] for name in keywords})


@cache
def _signature(kind: str) -> tuple[list[str], list[str]]:
    arguments = arguments_of(kind)
    return [arg.name for arg in arguments if not arg.kwarg_only], [arg.name for arg in arguments if arg.kwarg_only]


def _is_grad_mode(context: Any) -> bool:
    """Whether the context manager only sets the grad mode. Any other kind has code that would have to run."""
    return "grad" in (context.definition.name if isinstance(context, Instance) else type(context).__name__)


def is_instance(value: Any, wanted: Type) -> bool:
    if isinstance(value, Instance | Member):
        return wanted.definition is (value.definition if isinstance(value, Instance) else value.enum)
    if wanted.name in ("Optional", "Union"):
        return any(is_instance(value, item) for item in wanted.items) or (value is None and wanted.name == "Optional")
    if wanted.name != (
        "Tensor" if isinstance(value, torch.Tensor) else "None" if value is None else kind_of(value).__name__
    ):
        return wanted.name == "Any"
    if isinstance(value, tuple):
        return len(value) == len(wanted.items) and all(map(is_instance, value, wanted.items))
    parts = [value, value.values()] if isinstance(value, dict) else [value]
    return all(is_instance(item, type) for part, type in zip(parts, wanted.items, strict=False) for item in part)


class Interpreter:
    def __init__(self, effects: Effects, watch: Watcher | None = None) -> None:
        self.effects = effects
        self.watch = watch
        self.state: dict[Attribute, Any] = {}
        self.copies: dict[int, Any] = {}  # one memo for all attributes, so that tied ones stay tied

    def call(self, method: Method, args: Mapping[str, Any]) -> list[Any]:
        given = {**method.defaults, **args}
        return self.run_block(method.body, [given[name] for name in method.keywords], {})

    def run_block(self, block: Block, args: Sequence[Any], values: dict[Value, Any]) -> list[Any]:
        unread: dict[Value, int] = {}  # remaining reads, so that an activation is freed after its last one
        self.assign(block.params, args, values)
        for op in block.ops:
            results = self.run_op(op, {name: self.read(arg, values) for name, arg in op.args.items()}, values)
            self.assign(op.results, results, values)
            unread.update((result, result.use_count) for result in op.results)
            for operand in op.operands:
                if isinstance(operand, Value) and operand in unread:
                    unread[operand] -= 1
                    if not unread[operand]:
                        del values[operand]
        return [self.read(result, values) for result in block.results]

    def assign(self, targets: Sequence[Value], objects: Sequence[Any], values: dict[Value, Any]) -> None:
        for target, found in zip(targets, objects, strict=True):
            values[target] = found
            if self.watch:
                self.watch(target, found)

    def read(self, arg: Arg, values: dict[Value, Any]) -> Any:
        if isinstance(arg, Value):
            return values[arg]
        if isinstance(arg, Attribute):
            if arg not in self.state:
                written = self.effects.is_written(arg)
                self.state[arg] = copy.deepcopy(arg.value, self.copies) if written else arg.value
            return self.state[arg]
        return [self.read(item, values) for item in arg] if type(arg) is tuple else arg

    def plain(self, number: Any) -> Any:
        """A condition or a count as a plain number. The lowering overrides this for symbolic numbers."""
        return number

    def run_op(self, op: Op, args: dict[str, Any], values: dict[Value, Any]) -> Sequence[Any]:
        match op.kind:
            case "prim::Call":
                return self.call(op.callee, args)
            case "prim::If":
                return self.run_block(op.blocks[0 if self.plain(args["condition"]) else 1], [], values)
            case "prim::With" if _is_grad_mode(args["context"]):
                return self.run_block(op.blocks[0], [None] * len(op.blocks[0].params), values)
            case "prim::Loop":
                condition, carried = args["condition"], args["carried"]
                for index in itertools.count() if args["trips"] is None else range(self.plain(args["trips"])):
                    if not self.plain(condition):
                        break
                    condition, *carried = self.run_block(op.blocks[0], [index, *carried], values)
                return list(carried)
            case "prim::Unpack":
                return list(builtins.items_of(args["self"]))
            case "prim::SetAttr":
                self.state[op.args["attribute"]] = args["value"]
            case "prim::SetField":
                args["self"].fields[args["name"]] = args["value"]
            case "prim::Print" | "aten::warn":
                pass
            case _:
                result = self.compute(op, args)
                return [result] if len(op.results) == 1 else result if op.results else []
        return []

    def compute(self, op: Op, args: dict[str, Any]) -> Any:
        match op.kind:
            case "prim::GetAttr":
                return args["attribute"]
            case "prim::ListConstruct":
                return list(args["items"])
            case "prim::TupleConstruct":
                return tuple(args["items"])
            case "prim::DictConstruct":
                return dict(zip(args["keys"], args["values"], strict=True))
            case "prim::CreateObject" if op.result.type.definition:
                return Instance(op.result.type.definition, {})
            case "prim::GetField" if isinstance(args["self"], Instance):
                return args["self"].fields[args["name"]]
            case "prim::ToList":
                return args["self"].tolist()
            case "prim::IsInstance":
                return any(is_instance(args["self"], type) for type in op.args["types"])
            case "prim::Uninitialized":
                return None
            case "prim::CallPython":
                return op.callee(**args | {name: arg for name, arg in op.args.items() if is_literal(arg)})
            case "prim::CallLayer" if op.layer:
                return self.build(op.layer)(**args)
        if op.kind == LAYOUT:
            return args["layout"].apply(args["self"])
        if op.kind in (GUARD, SMALL):
            return args.get("size")
        if not arguments_of(op.kind) and not builtins.python_for(op.kind):
            raise CannotRunError(op.kind)
        return call_kernel(op.kind, args)

    def build(self, layer: Module) -> torch.nn.Module:
        assert layer.recipe is not None
        built = standard_layers.build(layer.recipe)
        state = {
            attribute.path.removeprefix(f"{layer.path}."): self.read(attribute, {})
            for module in layer.walk()
            for attribute in module.attributes.values()
            if attribute.role in ("parameter", "buffer")
        }
        built.load_state_dict(state, assign=True)
        return built.eval()
