"""The nodes and weights of an ONNX model as they are collected. A tensor is represented by its name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from onnx import TensorProto
from torch import Tensor

from unjit.converter.targets import OPSETS
from unjit.converter.targets.writer import Writer
from unjit.passes.fitting.demands import feeding
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.quantized import LAYERS

Input: TypeAlias = str | Node | Tensor | Sequence[Dim]
Row: TypeAlias = Callable[["Model", Node], "str | Node"]

TYPES = {
    **{getattr(torch, name): getattr(TensorProto, name.upper()) for name in ("float", "double", "float16", "bfloat16")},
    **{getattr(torch, name): getattr(TensorProto, name.upper()) for name in ("bool", "uint8", "int8", "int16")},
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}
_SMALL = 64  # constants up to this size stay float32 at fp16: an epsilon, a scale, a mask's fill


class Op(NamedTuple):
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    scope: tuple[int, ...] = ()
    captured: Sequence[str] = ()  # what the blocks among its attributes read from outside

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.captured]


class Typed(NamedTuple):
    name: str
    dtype: torch.dtype
    rank: int


class Block(NamedTuple):
    ops: Sequence[Op]
    parameters: Sequence[Typed]
    results: Sequence[Typed]


class Model(Writer[str]):
    """With `may_rise`, a row that needs a later opset gets it. The model then has to be written again, at `needed`."""

    takes_empty = takes_float64 = True

    def __init__(
        self,
        table: Mapping[str, Row],
        graph: Graph,
        input_names: Sequence[str],
        output_names: Sequence[str],
        *,
        opset: int = OPSETS[0],
        may_rise: bool = False,
        half: bool = False,
    ) -> None:
        super().__init__(table, graph)
        self.opset = self.needed = opset
        self.half, self._may_rise = half, may_rise
        self.input_names, self.output_names = dict(zip(graph.inputs, input_names, strict=True)), output_names
        self.narrows = False  # a float64 layer is computed in float32
        self.producers: dict[str, Op] = {}
        self.constants: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}  # for a name that stands for another
        self._names = Counter([*input_names, *output_names])
        self._known: dict[Any, Any] = {}
        # What the layers read of each input. `checks.py` may put the tests of the sizes in between.
        self.entries = {node: self.fresh(f"{name}.checked") for node, name in self.input_names.items()}
        self.aliases |= {self.entries[node]: name for node, name in self.input_names.items()}

    @cached_property
    def gates(self) -> set[Node]:
        """The nodes that are read only by products with a layer's activations, and whose results go on to a layer."""
        nodes, inner = self.graph.nodes(), feeding(self.graph, lambda node: node.op in LAYERS)
        products = {
            node for node in nodes if node.op == "mul" and node in inner and all(x.data is None for x in node.inputs)
        }
        others = {x for node in nodes if node not in products for x in node.inputs}
        return {x for node in products for x in node.inputs} - others - set(self.graph.outputs)

    def reaches(self, opset: int) -> bool:
        if self._may_rise:
            self.needed = max(self.needed, opset)
        return opset <= self.needed

    def needs(self, opset: int) -> None:
        if not self.reaches(opset):
            raise Limit(f"it needs opset {opset}")

    def fresh(self, wish: str) -> str:
        name = wish
        while self._names[name]:
            name = f"{wish}_{self._names[wish]}"
            self._names[wish] += 1
        self._names[name] += 1
        return name

    def add(self, kind: str, *inputs: Input, **attributes: Any) -> str:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, count: int, *inputs: Input, name: str = "", **attributes: Any) -> list[str]:
        """Add an op with `count` outputs, or reuse an identical op that exists already."""
        names = [self._name_of(x, "weight" if at < 2 else "bias") for at, x in enumerate(inputs)]
        key = kind, count, name, self.scope, *names, repr(attributes)
        if key not in self._known or kind.startswith("Random"):
            scope = "".join(f"/{part}" for part in self._module.split(".") if part)  # as torch's exporter has it
            name = self.fresh(name or f"{scope}/{kind}")
            self._known[key] = outputs = [self.fresh(f"{name}_output_{at}") for at in range(count)]
            self.producers |= dict.fromkeys(outputs, Op(kind, name, names, outputs, attributes, self.scope))
        return self._known[key]

    def with_blocks(self, kind: str, count: int, inputs: Sequence[Input], blocks: Mapping[str, Block]) -> str:
        """Returns the first of its outputs."""
        op, captured = self.producers[self.several(kind, max(count, 1), *inputs, name=self.fresh(kind))[0]], []
        for block in blocks.values():
            own = {*(each.name for each in block.parameters), *(name for op in block.ops for name in op.outputs)}
            captured += [name for op in block.ops for name in op.reads if name not in own]
        self.producers |= dict.fromkeys(op.outputs, op._replace(attributes=dict(blocks), captured=captured))
        return op.outputs[0]

    @property
    def _module(self) -> str:
        return self.current.origin.module if self.current and self.current.origin else ""

    def _name_of(self, x: Input, role: str) -> str:
        if isinstance(x, Tensor):
            return self.weight(x, role)
        return x if isinstance(x, str) else self[x if isinstance(x, Node) else self.vector(x)]

    def weight(self, data: Tensor, role: str) -> str:
        return self.constant(data, f"{self._module}.{role}".lstrip("."))

    def constant(self, data: Tensor, name: str = "") -> str:
        """At fp16 a weight is cast back where it is read, so inputs, outputs and arithmetic stay float32."""
        if self.half and data.dtype == torch.float32 and data.numel() > _SMALL and data.half().isfinite().all():
            return self.cast(self.stored(data.half(), name), data.dtype)
        return self.stored(data, name)

    def stored(self, data: Tensor, name: str) -> str:
        data = self.weights.first_like(data)
        if id(data) not in self._known:
            self._known[id(data)] = self.fresh(name if name and data.numel() > 1 else "constant")
            self.constants[self._known[id(data)]] = data
        return self._known[id(data)]

    def cast(self, x: Input, dtype: torch.dtype) -> str:
        return self.add("Cast", x, to=TYPES[dtype])
