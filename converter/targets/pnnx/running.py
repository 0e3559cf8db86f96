"""Run a pnnx graph in torch, from nothing but what its two files say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjit.converter.targets.pnnx.expressions import evaluate
from unjit.converter.targets.pnnx.graph import ATTRIBUTE, EXPRESSION, INPUT, OPEN_END, OUTPUT, Graph, Node, Operand
from unjit.converter.values import tensors
from unjit.passes.analysis.interpreter import CannotRunError, call_kernel
from unjit.passes.ir.schemas import overloads_of


class Runner:
    """`modules` run the nodes that stand for whole modules, by their names."""

    def __init__(self, graph: Graph, modules: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self._graph = graph
        self._modules = modules or {}
        self._layers = {n: built_layer(n.type, n.params, n.weights) for n in graph if n.type.startswith("nn.")}
        self._last_readers = {operand: node for node in graph for operand in node.inputs}

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> list[Any]:
        """What each output node is given."""
        given, results = iter(inputs), []
        values: dict[Operand, Any] = {}
        for node in self._graph:
            args = [values[operand] for operand in node.inputs]
            if node.type == OUTPUT:
                results += args
                continue
            named = {key: values[operand] for key, operand in node.keys.items()}
            result = next(given) if node.type == INPUT else self._run(node, args, named)
            is_whole = node.type in (EXPRESSION, "prim::TupleConstruct") or not isinstance(result, tuple | list)
            values.update(zip(node.outputs, [result] if is_whole else tensors(result), strict=False))
            for operand in {operand for operand in node.inputs if self._last_readers[operand] is node}:
                del values[operand]
        return results

    def _run(self, node: Node, args: list[Any], named: dict[str, Any]) -> Any:
        if node.name in self._modules:
            return self._modules[node.name](*args)
        if node in self._layers:
            return _call_layer(self._layers[node], args, named)
        if node.type == ATTRIBUTE:
            return node.weights["data"]
        keywords = (named or dict(zip(["input"], args, strict=False))) | node.params
        if node.type in _IRREGULAR:
            return _IRREGULAR[node.type](args, keywords)
        if "::" in node.type:
            return _call_op(node.type, args)
        package, _, name = node.type.rpartition(".")
        if package == "Tensor":
            return getattr(keywords.pop("input"), name)(**keywords)
        return getattr({"F": F, "torch": torch, "torch.fft": torch.fft}[package], name)(**keywords)


def built_layer(type: str, settings: Mapping[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        layer: nn.Module = getattr(nn, type.removeprefix("nn."))(**settings)
    counters = {key: count for key, count in layer.state_dict().items() if key == "num_batches_tracked"}
    layer.load_state_dict({**counters, **{key: weight.detach() for key, weight in weights.items()}}, assign=True)
    return layer.eval()


def _call_layer(layer: nn.Module, args: list[Any], named: dict[str, Any]) -> Any:
    if isinstance(layer, nn.MultiheadAttention):
        data = [named.pop(key) for key in ("query", "key", "value") if key in named] or args[: len(args) - len(named)]
        return layer(*data, *data[-1:] * (3 - len(data)), **named)
    if isinstance(layer, nn.LSTM) and len(args) == 3:
        return layer(args[0], tuple(args[1:]))
    return layer(*args)


def _call_op(name: str, args: list[Any]) -> Any:
    """The file does not name the overload, so this takes the first that accepts the arguments as they are."""

    def conversions(schema: torch.FunctionSchema) -> int:
        pairs = zip((str(argument.type) for argument in schema.arguments), args, strict=False)
        return sum(_converts(formal, arg) for formal, arg in pairs)

    failure: Exception = RuntimeError(f"{name} has no overload with {len(args)} arguments")
    for schema in sorted(overloads_of(name), key=conversions):
        if len(schema.arguments) == len(args) and not schema.is_mutable:
            named = {argument.name: arg for argument, arg in zip(schema.arguments, args, strict=True)}
            try:
                return call_kernel(f"{name}.{schema.overload_name}".rstrip("."), named)
            except (RuntimeError, CannotRunError) as error:
                failure = error
    raise failure


def _converts(formal: str, arg: Any) -> bool:
    """Whether a number would be taken for one of another type."""
    if isinstance(arg, list) and arg:
        return _converts(formal.removeprefix("List[").removesuffix("]"), arg[0])
    return formal in ("bool", "int", "float", "complex") and formal != type(arg).__name__


def _window(k: dict[str, Any]) -> tuple[Any, ...]:
    """The index for a slice's parameters, which are plural if it has several axes. A step of 0 selects."""
    columns = [k.get(f"{key}s", [k.get(key, OPEN_END)]) for key in ("dim", "start", "end", "step", "select")]
    index: list[Any] = [slice(None)] * k["self" if "self" in k else "input"].dim()
    for axis, start, end, step, position in zip(*columns, strict=True):
        index[axis] = slice(start, end, step) if step else position
    return tuple(index)


def _slice_copy(_args: list[Any], k: dict[str, Any]) -> Tensor:
    result: Tensor = k["self"].clone()
    result[_window(k)] = k["src"]
    return result


def _indices(items: Any) -> list[Tensor | None]:
    items = evaluate(items, []) if isinstance(items, str) else items
    return [None if item is None else torch.as_tensor(item) for item in items]


def _index_put(_args: list[Any], k: dict[str, Any]) -> Tensor:
    values = torch.as_tensor(k["values"], dtype=k["input"].dtype)
    return torch.ops.aten.index_put(k["input"], _indices(k["indices"]), values, k["accumulate"])


_IRREGULAR: dict[str, Callable[[list[Any], dict[str, Any]], Any]] = {
    EXPRESSION: lambda args, k: evaluate(k["expr"], args),
    "prim::TupleConstruct": lambda args, _: tuple(args),
    "prim::DictConstruct": lambda args, _: dict(zip(args[::2], args[1::2], strict=True)),
    "torch.cat": lambda args, k: torch.cat(args, k["dim"]),
    "torch.stack": lambda args, k: torch.stack(args, k["dim"]),
    "torch.einsum": lambda args, k: torch.einsum(k["equation"], *args),
    "torch.where": lambda _, k: torch.where(*(k[key] for key in ("condition", "input", "other") if key in k)),
    "Tensor.clone": lambda args, _: args[0].clone(),
    "Tensor.copy": lambda _, k: k["self"].clone().copy_(k["src"]),
    "Tensor.expand": lambda _, k: k["input"].expand(k["sizes"]),
    "Tensor.fill": lambda _, k: k["input"].clone().fill_(k["value"]),
    "Tensor.index": lambda _, k: torch.ops.aten.index(k["input"], _indices(k["expr"])),
    "Tensor.index_put": _index_put,
    "Tensor.repeat": lambda _, k: k["input"].repeat(k["sizes"]),
    "Tensor.slice": lambda _, k: k["input"][_window(k)],
    "Tensor.slice_copy": _slice_copy,
}
