"""Watch one call go through the IR, for each module's output and the arithmetic that it does."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.converter.values import Call, describe
from unjit.passes.analysis import interpreter
from unjit.passes.analysis.effects import Effects
from unjit.passes.analysis.standard_layers import build
from unjit.passes.ir import Arg, Attribute, Module, Op, Program, Value

Shape = tuple[int, ...]


@dataclass
class Measurement:
    outputs: dict[Module, str] = field(default_factory=dict)
    flops: Counter[Module] = field(default_factory=Counter)  # its own and its children's
    seconds: defaultdict[Module, float] = field(default_factory=lambda: defaultdict(float))  # its own ops' alone

    def add(self, module: Module | None, multiplications: int) -> None:
        while module:
            self.flops[module] += 2 * multiplications
            module = module.parent


def measure(program: Program, call: Call) -> Measurement:
    """A multiplication and an addition count as two. Elementwise ops, norms and pools count as nothing."""
    found = Measurement()
    shapes: dict[Value, Any] = {}
    owners = {op: module for module in program.root.walk() for code in module.methods.values() for op in code.walk()}

    clock = 0.0

    def shape_of(arg: Arg) -> Any:
        if isinstance(arg, Value | Attribute):
            return shapes.get(arg) if isinstance(arg, Value) else _shape(arg.value)
        return [shape_of(item) for item in arg] if isinstance(arg, tuple) else arg

    def watch(value: Value, result: Any) -> None:
        nonlocal clock
        if value.op and value.op.kind != "prim::Call":
            found.seconds[value.op.layer or owners.get(value.op, program.root)] += time.perf_counter() - clock
        note(value, result)
        clock = time.perf_counter()

    def note(value: Value, result: Any) -> None:
        shapes[value], op = _shape(result), value.op
        if op is None or value is not op.results[0]:
            return
        producer = op.callee.owner if op.kind == "prim::Call" else op.layer
        if isinstance(producer, Module) and isinstance(result, Tensor | tuple | list | dict):
            found.outputs[producer] = describe(result)
        args = {name: shape_of(arg) for name, arg in op.args.items()}
        if op.kind == "prim::CallLayer" and op.layer and op.layer.short_class_name.startswith("Transformer"):
            for module, multiplications in _transformer(op.layer, *list(args.values())[:2]):
                found.add(module, multiplications)
        elif count := _multiplications(op):
            found.add(op.layer or owners.get(op, program.root), count(args, shapes[value]))

    effects = Effects(program)
    clock = time.perf_counter()
    results = interpreter.run(program.root.methods[call.method], call.args, effects, watch)
    found.outputs[program.root] = ", ".join(map(describe, results))
    return found


def unpacked(value: Any) -> Any:
    """The weight and the bias of a quantized layer's packed parameters. Anything else stays as it is."""
    packed: Any = value
    return packed.unpack() if isinstance(value, torch.ScriptObject) and packed._has_method("unpack") else value


def _shape(value: Any) -> Any:
    if isinstance(value, torch.ScriptObject) and (parts := unpacked(value)) is not value:
        value = parts[0]
    if isinstance(value, Tensor):
        return () if value.is_nested else tuple(value.shape)
    return [_shape(item) for item in value] if isinstance(value, tuple | list) else value


def _product(factor: str) -> Callable[[dict[str, Any], Shape], int]:
    """Each element of the result is a sum along the last axis of `factor`."""
    return lambda args, result: math.prod(result) * args[factor][-1]


def _convolution(args: dict[str, Any], result: Shape, *, transposed: bool = False) -> int:
    weight = args.get("weight") or args["packed_weight"]
    spread = next(iter(args.values())) if args.get("transposed", transposed) else result
    return math.prod(spread) * math.prod(weight[1:])


def _attention(args: dict[str, Any], result: Shape) -> int:
    return (math.prod(args["query"]) + math.prod(result)) * args["key"][-2]


def _recurrence(args: dict[str, Any], result: Shape) -> int:
    weights = args.get("params") or [args["w_ih"], args["w_hh"]]
    return math.prod(result[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


def _einsum(args: dict[str, Any], result: Shape) -> int:
    terms, _, kept = args["equation"].replace(" ", "").partition("->")
    summed: dict[str, int] = {}
    for term, shape in zip(terms.split(","), args["tensors"], strict=False):
        head, _, tail = term.partition("...")
        summed.update([*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)])
    contracted = [size for axis, size in summed.items() if axis not in kept and terms.count(axis) > 1]
    return math.prod(result) * math.prod(contracted) if contracted else 0


_COUNTS: dict[str, Callable[[dict[str, Any], Shape], int]] = {
    **dict.fromkeys(("aten::matmul", "aten::mm", "aten::bmm", "aten::mv"), _product("self")),
    **dict.fromkeys(("aten::_convolution", "aten::convolution", "aten::_convolution_mode"), _convolution),
    **dict.fromkeys(("aten::conv1d", "aten::conv2d", "aten::conv3d"), _convolution),
    **dict.fromkeys(("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"), _recurrence),
    **dict.fromkeys(("aten::lstm_cell", "aten::gru_cell", "aten::rnn_tanh_cell", "aten::rnn_relu_cell"), _recurrence),
    "aten::linear": _product("input"),
    "aten::addmm": _product("mat1"),
    "aten::baddbmm": _product("batch1"),
    "aten::einsum": _einsum,
    "aten::scaled_dot_product_attention": _attention,
}


def _whole_layer(layer: Module, args: dict[str, Any], result: Any) -> int:
    """A scripted standard layer is one op in the IR, so its count comes from its class and its weights."""
    name, (first, *rest) = layer.short_class_name, args.values()
    if name.startswith("Conv"):
        weight = _shape(layer.attributes["weight"].value)
        return _convolution({"input": first, "weight": weight}, result, transposed="Transpose" in name)
    if name.startswith("Linear"):
        return math.prod(result) * first[-1]
    if name == "MultiheadAttention" and layer.recipe:
        return _multihead(first, rest[0], rest[1], layer.recipe[1].get("batch_first", False))
    if name.startswith(("RNN", "LSTM", "GRU")):
        weights = [_shape(each.value) for each in layer.attributes.values() if each.role == "parameter"]
        return _recurrence({"params": weights}, first if isinstance(first, tuple) else first[0]) if weights else 0
    return 0


def _multihead(query: Shape, key: Shape, value: Shape, batch_first: bool) -> int:
    projections = (2 * math.prod(query) + math.prod(key) + math.prod(value)) * query[-1]
    return projections + 2 * math.prod(query) * key[-2 if batch_first else 0]


def _transformer(whole: Module, first: Shape, second: Any = None) -> Iterator[tuple[Module, int]]:
    """The parts of a scripted `nn.Transformer`, or of its encoder, its decoder or one of their layers."""
    assert whole.recipe
    batch_first = any(getattr(part, "batch_first", False) for part in build(whole.recipe).modules())
    target, memory = (second, first) if whole.short_class_name == "Transformer" else (first, second)
    for layer in (module for module in whole.walk() if "self_attn" in module.children):
        parts = layer.children
        x = target if "multihead_attn" in parts else first
        yield parts["self_attn"], _multihead(x, x, x, batch_first)
        if "multihead_attn" in parts:
            yield parts["multihead_attn"], _multihead(x, memory, memory, batch_first)
        for linear in (parts["linear1"], parts["linear2"]):
            yield linear, math.prod(x[:-1]) * linear.attributes["weight"].value.numel()


def _multiplications(step: Op) -> Callable[[dict[str, Any], Shape], int] | None:
    op = step.kind.partition(".")[0]
    if op == "prim::CallLayer" and step.layer:
        return partial(_whole_layer, step.layer)
    if op.startswith("aten::conv_transpose"):
        return lambda args, result: _convolution(args, result, transposed=True)
    if op.removesuffix("_relu") in ("quantized::conv1d", "quantized::conv2d", "quantized::conv3d"):
        return _convolution
    if op in ("quantized::linear", "quantized::linear_relu", "quantized::linear_dynamic"):
        return _product("X")
    return _COUNTS.get(op)
