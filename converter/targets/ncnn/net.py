"""The layers of an ncnn model as they are collected. A Mat has at most four axes, and is reshaped only on demand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.converter.targets.lowering.graph import Graph, Node, Shape
from unjit.converter.targets.lowering.writer import Writer
from unjit.converter.targets.ncnn import files
from unjit.converter.targets.ncnn.files import Layer

MOST_AXES = 4


class Blob(NamedTuple):
    """It has a node's elements in their order, in whatever shape its layer gave them."""

    name: str
    shape: Shape
    is_int32: bool = False  # as an integer input is. Every layer but Embed needs floats.


class Net(Writer[Blob]):
    def __init__(self, table: Mapping[str, Callable[[Net, Node], Blob | Node]], graph: Graph, *, half: bool) -> None:
        super().__init__("ncnn", table)
        self.layers: list[Layer] = []
        self.uses = graph.uses()
        self.producers: dict[str, Layer] = {}
        self._half = half
        self._forms: dict[tuple[object, Shape | None], Blob] = {}

    def add(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shape: Sequence[int],
        settings: dict[int, Any] | None = None,
        weights: Sequence[bytes] = (),
    ) -> Blob:
        name = str(len(self.layers))
        sources = [blob.name for blob in inputs]
        self.producers[name] = Layer(kind, sources, [name], settings or {}, list(weights), [self.current])
        self.layers.append(self.producers[name])
        return Blob(name, tuple(shape))

    def tagged(self, data: Tensor) -> bytes:
        return files.tagged(data, half=self._half)

    def floats(self, node: Node, shape: Sequence[int] | None = None) -> Blob:
        """The node as float32, in this shape or in the one that it has."""
        if node.data is not None:
            held, data = tuple(shape or mat_shape(node.shape)), [files.raw(node.data)]
            return self._once((node, held), lambda: self.add("MemoryData", [], held, sizes(held), data))
        blob = self[node]
        if blob.is_int32:
            scale = [files.raw(torch.ones(1))]
            blob = self._once((blob, None), lambda: self.add("Dequantize", [blob], blob.shape, {0: 1, 1: 0}, scale))
            self.producers[blob.name].nodes = [None]  # whatever reads it, integers must not be taken for floats
        return self.reshaped(blob, tuple(shape or blob.shape))

    def reshaped(self, blob: Blob, shape: Shape) -> Blob:
        if shape == blob.shape:
            return blob
        return self._once((blob, shape), lambda: self.add("Reshape", [blob], shape, sizes(shape)))

    def _once(self, key: tuple[object, Shape | None], make: Callable[[], Blob]) -> Blob:
        if key not in self._forms:
            self._forms[key] = make()
        return self._forms[key]


def sizes(shape: Shape) -> dict[int, int]:
    """The settings w, h, d and c."""
    return dict(zip((0, 1, 11, 2) if len(shape) == MOST_AXES else (0, 1, 2), reversed(shape), strict=False))


def spare_axes(*shapes: Shape) -> int:
    """How many leading axes, of size 1 in all the shapes, the Mats go without: the batch, and more if they must."""
    rank = len(shapes[0])
    ones = sum(1 for _ in itertools.takewhile(lambda sizes: set(sizes) == {1}, zip(*shapes, strict=True)))
    return max(min(ones, rank - 1, max(1, rank - MOST_AXES)), 0)


def mat_shape(shape: Shape) -> Shape:
    """Without a batch of 1, and with the first axes merged if there are still too many."""
    shape = shape[spare_axes(shape) :] or (1,)
    return shape if len(shape) <= MOST_AXES else (math.prod(shape[: 1 - MOST_AXES]), *shape[1 - MOST_AXES :])
