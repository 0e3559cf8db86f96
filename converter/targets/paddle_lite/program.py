"""A Paddle program and its weights. The field numbers are those of Paddle's framework.proto."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from unjit.converter.targets.protobuf import message
from unjit.converter.targets.writer import Writer
from unjit.passes.ir.sizes import Dim, is_free
from unjit.passes.small.graph import Graph, Node

Input: TypeAlias = str | Node | Tensor | Sequence[str | Node | Tensor]

BOOL, INT32, INT64, FLOAT32 = 0, 2, 3, 5
_TENSOR, _FEED, _FETCH = 7, 9, 10
_ATTRIBUTES = {int: (0, 3), float: (1, 4), str: (2, 5), list: (3, 6), bool: (6, 10)}  # each kind's number and field


class Program(Writer[str]):
    """A tensor is the name of its variable. It is float32, and has at least one axis."""

    largest_size = 2**24

    def __init__(self, table: Mapping[str, Callable[[Program, Node], str | Node]], graph: Graph, *, half: bool) -> None:
        super().__init__(table, graph)
        self._known: dict[Any, str] = {}
        self._half = half
        self._variables = [
            _variable("feed", message((1, _FEED)), True),
            _variable("fetch", message((1, _FETCH)), True),
        ]
        self._ops: list[bytes] = []
        self._weights: dict[str, bytes] = {}
        self._input_names: dict[Node, str] = {}
        self.kinds: set[str] = set()  # of the ops that were added

    def add(
        self,
        kind: str,
        inputs: Mapping[str, Input],
        shape: Sequence[Dim],
        attributes: Mapping[str, Any] | None = None,
        *,
        slots: Sequence[str] = ("Out",),
        dtype: int = FLOAT32,
    ) -> str:
        """Returns the first of the op's outputs. It has one for each slot, which may be named more than once."""
        given = {slot: self._names(value) for slot, value in inputs.items()}
        results = [self._declare(f"{kind}#{len(self._variables)}", shape, dtype) for _ in slots]
        outputs = {slot: [x for x, own in zip(results, slots, strict=True) if own == slot] for slot in slots}
        self.kinds.add(kind)
        self._ops.append(_op(kind, given, outputs, attributes or {}))
        return results[0]

    def converted(self, x: str | Node, shape: Sequence[Dim], source: int, target: int) -> str:
        return self.add("cast", {"X": x}, shape, {"in_dtype": source, "out_dtype": target}, dtype=target)

    def integers(self, sizes: Sequence[Dim]) -> str:
        """The sizes become an int32 vector."""
        if tuple(sizes) not in self._known:
            self._known[tuple(sizes)] = self.converted(self.vector(sizes), [len(sizes)], FLOAT32, INT32)
        return self._known[tuple(sizes)]

    def feed(self, node: Node) -> str:
        name = self._declare(self._input_names.get(node, "refused"), node.shape, FLOAT32)
        self._ops.append(_op("feed", {"X": ["feed"]}, {"Out": [name]}, {"col": len(self._ops)}))
        return name

    def _rounded(self, data: Tensor) -> Tensor:
        is_half = self._half and data.is_floating_point() and data.dim() > 1 and data.half().isfinite().all()
        return self.weights.first_like((data.half() if is_half else data).float())

    def holds(self, data: Tensor) -> bool:
        return id(self._rounded(data)) in self._known

    def constant(self, data: Tensor) -> str:
        data = self._rounded(data)
        if id(data) not in self._known:
            name = self._known[id(data)] = self._declare(
                f"weight#{len(self._variables)}", data.shape, FLOAT32, is_weight=True
            )
            header = _tensor(data.shape, FLOAT32)
            self._weights[name] = struct.pack("<IQIi", 0, 0, 0, len(header)) + header + data.numpy().tobytes()
        return self._known[id(data)]

    def save(self, inputs: Sequence[str], outputs: Sequence[str], program: Path, weights: Path) -> None:
        graph = self.graph
        self._input_names = dict(zip(graph.inputs, inputs, strict=True))
        for column, (result, node, name) in enumerate(zip(self.write(), graph.outputs, outputs, strict=True)):
            # An output needs its own variable. The default libraries lack `assign`, so a one-input concat copies it.
            self._ops.append(
                _op("concat", {"X": [result]}, {"Out": [self._declare(name, node.shape, FLOAT32)]}, {"axis": 0})
            )
            self._ops.append(_op("fetch", {"X": [name]}, {"Out": ["fetch"]}, {"col": column}))
        block = message((1, 0), (2, -1), (3, self._variables), (4, self._ops))
        program.write_bytes(message((1, block)))
        with weights.open("wb") as file:
            file.writelines(self._weights[name] for name in sorted(self._weights))

    def _names(self, value: Input) -> list[str]:
        items = [value] if isinstance(value, str | Node | Tensor) else value
        return [x if isinstance(x, str) else self[x] if isinstance(x, Node) else self.constant(x) for x in items]

    def _declare(self, name: str, shape: Sequence[Dim], dtype: int, *, is_weight: bool = False) -> str:
        self._variables.append(
            _variable(name, message((1, _TENSOR), (3, message((1, _tensor(shape, dtype))))), is_weight)
        )
        return name


def _tensor(shape: Sequence[Dim], dtype: int) -> bytes:
    return message((1, dtype), (2, [-1 if is_free(size) else size for size in shape] or [1]))


def _variable(name: str, kind: bytes, persists: bool) -> bytes:
    return message((1, name), (2, kind), (3, persists))


def _op(kind: str, inputs: dict[str, list[str]], outputs: dict[str, list[str]], attributes: Mapping[str, Any]) -> bytes:
    given, made = ([message((1, slot), (2, names)) for slot, names in slots.items()] for slots in (inputs, outputs))
    return message((1, given), (2, made), (3, kind), (4, [_attribute(*item) for item in attributes.items()]))


def _attribute(name: str, value: Any) -> bytes:
    value = list(value) if isinstance(value, tuple | range) else value
    kind, field = _ATTRIBUTES[type(value)]
    return message((1, name), (2, kind), (field, value))
