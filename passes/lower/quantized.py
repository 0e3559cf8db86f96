"""Ops on quantized tensors, as float ops whose results are rounded to the source's own grids."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import example
from unjit.passes.lower.tape import Tape, changed, shares_memory, tensors_in
from unjit.passes.ops.quantized import KERNELS
from unjit.passes.small import make
from unjit.passes.small.graph import Node, stamp
from unjit.passes.small.grids import Grid

_INTEGERS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}


class Quantized:
    def __init__(self, tape: Tape, inside: Callable[..., Any]) -> None:
        """`inside` calls a function of float tensors, and records its ops."""
        self._tape, self._memory, self._inside = tape, tape.memory, inside

    def takes(self, op: OpOverload, tensors: Sequence[Tensor]) -> bool:
        is_quantized = any(x.is_quantized for x in tensors)
        return (is_quantized or op._schema.name in KERNELS) and any(map(self._memory.is_traced, tensors))

    def record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], twin: Callable[[], Any]) -> Any:
        """Record a quantized op as float ops. For an in-place op, `twin` returns the out-of-place version."""
        name, subject = op._schema.name, args[0]
        if name == "aten::quantize_per_tensor" and any(map(self._memory.is_traced, tensors_in(args[1:]))):
            raise Limit("a scale that is computed from the input")
        if name in ("aten::q_scale", "aten::q_zero_point", "aten::qscheme"):
            return op(*args)
        if name == "aten::int_repr":
            grid, x = _grid_of(subject), self._memory.read(subject)
            return self._bound(op(*args), Node("int_repr", (x,), x.shape, grid.dtype, {"grid": grid}))
        if name not in KERNELS and op.namespace != "aten":
            raise Limit("")
        function = partial(KERNELS[name], self._floats) if name in KERNELS else twin() if op._schema.is_mutable else op
        floats, keywords = changed(lambda x: self._floats(x) if isinstance(x, Tensor) else x, (args, kwargs))
        nodes = list(map(self._memory.read, tensors_in(self._inside(function, *floats, **keywords))))
        result = op(*example(args), **example(kwargs))
        for tensor, node in zip(tensors_in(result), nodes, strict=False):
            node = make.quantize(node, _grid_of(tensor)) if tensor.is_quantized else node
            if tensor is subject:
                self._memory.write(tensor, stamp(node, self._tape.origin))
            else:
                self._bound(tensor, node)
                self._memory.entangle(
                    *[tensor, subject] * (isinstance(subject, Tensor) and shares_memory(tensor, subject))
                )
        return result

    def _bound(self, tensor: Tensor, node: Node) -> Tensor:
        self._memory.bind(tensor, stamp(node, self._tape.origin))
        return tensor

    def _floats(self, x: Tensor, *, is_dynamic: bool = False) -> Tensor:
        if not x.is_quantized:
            return x
        with torch._C._DisableTorchDispatch():
            if self._memory.is_traced(x):
                return self._bound(x.dequantize(), self._memory.read(x))
            if x.qscheme() == torch.per_tensor_affine:
                parts = torch.tensor(x.q_scale()), torch.tensor(x.q_zero_point()), 0
            else:
                parts = x.q_per_channel_scales(), x.q_per_channel_zero_points(), x.q_per_channel_axis()
            if x.dtype not in _INTEGERS or parts[1].is_floating_point() or x.dim() < 2:
                return x.dequantize()
            return self._stored(self._tape.weights8.add(x.int_repr(), *parts, is_dynamic=is_dynamic))

    def _stored(self, weight: Tensor) -> Tensor:
        self._memory.store(weight, "")
        return weight

    def of_onnx(self, name: str, args: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Tensor | None:
        """Record a call of one of the helpers for ONNX's quantization ops. Return None unless it is an 8-bit case."""
        if name == "dynamic_matmul" and args["weight"].dim() == 2 and self._memory.is_traced(args["x"]):
            zero = torch.zeros(()) if args["zero"] is None else args["zero"]
            weight = self._tape.weights8.add(args["weight"].T.contiguous(), args["scale"], zero, 0, is_dynamic=True)
            return self._inside(torch.nn.functional.linear, args["x"], self._stored(weight))
        if name not in ("quantize", "dequantize") or args.get("block"):
            return None
        x, scale, zero, dtype = args["x"], args["scale"], args["zero"], args.get("dtype", args["x"].dtype)
        if dtype not in _INTEGERS.values() or any(map(self._memory.is_traced, tensors_in([scale, zero]))):
            return None
        zero = torch.zeros((), dtype=dtype) if zero is None else zero
        if not self._memory.is_traced(x):
            is_weight = name == "dequantize" and x.dim() > 1
            return self._stored(self._tape.weights8.add(x, scale, zero, args.get("axis") or 0)) if is_weight else None
        if scale.numel() > 1 or scale <= 0:
            return None
        grid, node = Grid(float(scale), int(zero), dtype), self._memory.read(x)
        if name == "quantize":
            if node.dtype != torch.float32 or args["bounds"][1] - args["bounds"][0] != 255:
                return None
            node = Node("int_repr", (make.quantize(node, grid),), node.shape, dtype, {"grid": grid})
        elif node.op == "int_repr" and node["grid"] == grid:
            (node,) = node.inputs
        else:
            node = make.quantize(make.mul(make.sub(make.cast(node, torch.float32), grid.zero_point), grid.scale), grid)
        return self._bound(run(args), node)


def _grid_of(x: Tensor) -> Grid:
    if x.dtype not in _INTEGERS or x.qscheme() != torch.per_tensor_affine:
        raise Limit("an activation that has 32 bits, or a scale for each channel")
    return Grid(x.q_scale(), x.q_zero_point(), _INTEGERS[x.dtype])
