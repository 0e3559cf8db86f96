"""Follow a `__setstate__`, to learn the attributes that it gives an object."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from unjit.converter.sources.torchscript.reading.graph import Graph, Node, Symbol
from unjit.converter.sources.torchscript.reading.unit import Function
from unjit.passes.analysis.interpreter import call_kernel
from unjit.passes.ir import builtins
from unjit.passes.ir.schemas import arguments_of

UNKNOWN: Any = object()
_MOST_STEPS = 1_000_000
_SILENT = ("prim::Print", "aten::warn", "aten::set_grad_enabled", "aten::manual_seed")
# These cost no more than what they are given. The packing of quantized weights belongs to them too.
_HARMLESS = ("aten::eq", "aten::ne", "aten::__not__", "aten::Int", "aten::Float", "aten::Bool", "aten::item")


class Restorer:
    """Without `computes`, it runs no loop and no op on tensors. What those would give is `UNKNOWN`."""

    def __init__(self, constant: Callable[[Any], Any], create: Callable[[str], Any], *, computes: bool) -> None:
        self._constant, self._create, self._computes = constant, create, computes
        self._steps = 0
        self.left_something_out = False

    def call(self, function: Function, args: Sequence[Any]) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return self._block(function.graph, args, {})[0]

    def _block(self, graph: Graph, args: Sequence[Any], values: dict[Symbol, Any]) -> list[Any]:
        def read(symbols: list[Symbol]) -> list[Any]:
            return [values[each] if each.value is ... else each.value for each in symbols]

        values.update(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            self._step()
            results = self._node(node, read(node.inputs), values)
            if results is UNKNOWN:
                self.left_something_out, results = True, [UNKNOWN] * len(node.outputs)
            values.update(zip(node.outputs, results, strict=True))
        return read(graph.outputs)

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise ValueError(f"__setstate__ has not ended after {_MOST_STEPS:,} steps")

    def _node(self, node: Node, args: list[Any], values: dict[Symbol, Any]) -> Any:
        """Its results."""
        match node.kind:
            case "prim::CallFunction":
                return [self.call(node.detail, args)]
            case "prim::With":
                return self._block(node.blocks[0], [UNKNOWN], values)
            case "prim::SetAttr" if args[0] is not UNKNOWN:
                args[0].fields[node.detail] = args[1]
                return []
            case "prim::CallMethod" if hasattr(args[0], "fields"):
                return [self.call(args[0].methods[node.detail], args)]
        if any(arg is UNKNOWN for arg in args):
            return UNKNOWN
        match node.kind:
            case "prim::If":
                return self._block(node.blocks[not args[0]], [], values)
            case "prim::Loop":
                return self._loop(node.blocks[0], args, values) if self._computes else UNKNOWN
            case "prim::Unpack":
                return list(args[0])
            case "prim::RaiseException":
                raise ValueError(f"__setstate__ raises: {args[0]}")
            case kind if kind in _SILENT:
                return []
        result = self._value(node, args)
        return UNKNOWN if result is UNKNOWN else [result] if len(node.outputs) == 1 else result if node.outputs else []

    def _loop(self, body: Graph, args: list[Any], values: dict[Symbol, Any]) -> list[Any]:
        trips, condition, *carried = args
        for index in range(trips):
            if not condition:
                break
            self._step()
            condition, *carried = self._block(body, [index, *carried], values)
        return carried

    def _value(self, node: Node, args: list[Any]) -> Any:
        match node.kind:
            case "prim::Constant":
                return self._constant(node.detail)
            case "prim::GetAttr":
                return args[0].fields.get(node.detail, UNKNOWN)
            case "prim::CreateObject":
                return self._create(node.outputs[0].type.qualified)
            case "prim::ListConstruct" | "prim::TupleConstruct":
                return args if node.kind == "prim::ListConstruct" else tuple(args)
            case "prim::DictConstruct":
                return dict(zip(args[::2], args[1::2], strict=True))
            case "prim::unchecked_cast" | "prim::unchecked_unwrap_optional":
                return args[0]
            case "prim::Uninitialized":
                return None
            case "prim::tolist" if self._computes:
                return args[0].tolist()
            case "prim::CallMethod" if self._computes:
                return getattr(args[0], node.detail)(*args[1:])
        if node.overload and (self._computes or _is_harmless(node, node.overload)):
            formal = [argument.name for argument in arguments_of(node.overload)]
            return call_kernel(node.overload, dict(zip(formal, args, strict=False)) | {"rest": args[len(formal) :]})
        if self._computes:
            raise ValueError(f"unjit cannot follow {node.kind} in __setstate__")
        return UNKNOWN


def _is_harmless(node: Node, kind: str) -> bool:
    if node.kind in _HARMLESS:
        return node.outputs[0].type.name != "Tensor"
    return "_prepack" in kind or (builtins.only_moves_items(kind) and "mul" not in kind)
