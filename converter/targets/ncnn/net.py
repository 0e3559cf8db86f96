"""The layers of an ncnn model as they are collected. A Mat has at most four axes, and is reshaped only on demand."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.converter.targets.ncnn import files
from unjit.converter.targets.ncnn.expressions import expressions, own_expression
from unjit.converter.targets.ncnn.files import Layer
from unjit.converter.targets.writer import Writer, with_one_open
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import LEAF, Dim, Term, is_free, product_of
from unjit.passes.small.graph import Graph, Node, Shape

MOST_AXES = 4
_MOST_COPIES = 8  # of a weight


class Blob(NamedTuple):
    """A tensor in ncnn. It holds a node's elements in order, in whatever shape its layer gave them."""

    name: str  # with a # in it, unless it is an input or an output
    shape: Shape
    is_int32: bool = False  # true for an integer input; every layer but Embed needs floats


class Net(Writer[Blob]):
    largest_size = 2**24

    def __init__(self, table: Mapping[str, Callable[[Net, Node], Blob | Node]], graph: Graph, *, half: bool) -> None:
        super().__init__(table, graph)
        self.layers: list[Layer] = []
        self.producers: dict[str, Layer] = {}
        self.images: dict[Node, Node] = {}  # for an input of bytes, the planes of floats that `from_pixels` makes of it
        self._half = half
        self._forms: dict[Any, Blob] = {}
        self._repeats: Counter[int] = Counter()
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes():
            for x in node.inputs:
                self.readers[x].append(node)
            if node.op in ("linear", "conv"):
                self.count_uses(node["weight"], 1)

    def add(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shape: Sequence[Dim],
        settings: dict[int, Any] | None = None,
        weights: Sequence[bytes] = (),
    ) -> Blob:
        name = f"#{len(self.layers)}"
        sources = [blob.name for blob in inputs]
        self.producers[name] = Layer(kind, sources, [name], settings or {}, list(weights), [self.current])
        self.layers.append(self.producers[name])
        return Blob(name, tuple(shape))

    def add_by_sizes(
        self, kind: str, x: Blob, shape: Sequence[Dim], lists: Mapping[int, Sequence[Dim]], settings: dict[int, Any]
    ) -> Blob:
        """A layer some of whose settings are lists of expressions."""
        texts, rulers = expressions(lists, self._ruler)
        return self.add(kind, [x, *rulers], shape, settings | texts)

    def ones(self, length: Dim) -> Blob:
        """A row of ones. Size expressions read its length, and its sum gives that length as a number."""
        width, rulers = expressions({9: [length]}, self._ruler)
        return rulers[0] if width[9] == "1w" else self.once(length, lambda: self._stretched(width, rulers, length))

    def _ruler(self, term: Term, length: Dim) -> Blob:
        if term.op != LEAF:
            return self.once(length, lambda: self._stretched(*own_expression(term, length, self._ruler), length))
        reading = self.graph.readings[term]
        blob, from_end = self[reading.inputs[0]], reading.inputs[0].rank - 1 - reading["axis"]
        if from_end >= len(blob.shape) or blob.shape[-1 - from_end] != length:
            raise Limit(f"an input of more than {MOST_AXES} axes", length)
        letter = ("whdc" if len(blob.shape) == MOST_AXES else "whc")[from_end]
        return self.once(length, lambda: self._stretched({9: f"1{letter}"}, [blob], length))

    def _stretched(self, width: Mapping[int, str], others: Sequence[Blob], length: Dim) -> Blob:
        current, self.current = self.current, None  # so that it stays float32, whatever reads it
        one = self.once("one", lambda: self.add("MemoryData", [], (1, 1), sizes((1, 1)), [files.raw(torch.ones(1))]))
        blob, self.current = self.add("Interp", [one, *others], (1, length), {0: 1, **width}), current
        return blob

    def count_uses(self, weight: Tensor, count: int) -> None:
        self._repeats[id(self.weights.first_like(weight))] += count

    def is_shared(self, weight: Tensor) -> bool:
        """Whether a weight is used so often, as in an unrolled loop, that it is stored once as data.

        Otherwise each layer holds its own copy, which is faster.
        """
        return self._repeats[id(self.weights.first_like(weight))] > _MOST_COPIES

    def tagged(self, data: Tensor) -> bytes:
        return files.tagged(data, half=self._half)

    def floats(self, node: Node, shape: Sequence[Dim] | None = None) -> Blob:
        """The node as float32, in this shape or in the one that it has."""
        if node.data is not None:
            held, data = tuple(shape or mat_shape(node.shape)), self.weights.first_like(node.data)
            return self.once((id(data), held), lambda: self.add("MemoryData", [], held, sizes(held), [files.raw(data)]))
        blob = self[node]
        if blob.is_int32:
            scale = [files.raw(torch.ones(1))]
            blob = self.once((blob, None), lambda: self.add("Dequantize", [blob], blob.shape, {0: 1, 1: 0}, scale))
            self.producers[blob.name].nodes = [None]  # whatever reads it, integers must not be taken for floats
        return self.reshaped(blob, tuple(shape or blob.shape))

    def reshaped(self, blob: Blob, shape: Shape) -> Blob:
        return blob if shape == blob.shape else self.once((blob, shape), lambda: self.reshape(blob, shape, {}))

    def reshape(self, blob: Blob, shape: Shape, settings: dict[int, Any]) -> Blob:
        """In ncnn's Reshape, a width or a height of 0 keeps the old size.

        With size expressions, a Reshape is a hundred times slower if the first axis of either Mat can be packed. So
        both Mats get a first axis of 1.
        """
        kept = dict(zip((-2, -1), blob.shape[-2:], strict=True)) if len(blob.shape) > 2 and not settings else {}
        pattern = [0 if is_free(size) and kept.get(at) == size else size for at, size in enumerate(shape, -len(shape))]
        if not is_free(opened := with_one_open(pattern)):
            return self.add("Reshape", [blob], shape, sizes(opened) | settings)
        if settings or sum(map(is_free, shape[:-2])) > 1:
            return self.add_by_sizes("Reshape", blob, shape, {6: shape[::-1]}, settings)
        row, stack = self.reshaped(blob, (1, product_of(shape))), (1, product_of(shape[:-2]), *shape[-2:])
        return self.reshaped(self.add_by_sizes("Reshape", row, stack, {6: stack[::-1]}, {}), shape)

    def once(self, key: Any, make: Callable[[], Blob]) -> Blob:
        if key not in self._forms:
            self._forms[key] = make()
        return self._forms[key]


def sizes(shape: Sequence[Dim]) -> dict[int, Any]:
    """The settings w, h, d and c."""
    return dict(zip((0, 1, 11, 2) if len(shape) == MOST_AXES else (0, 1, 2), reversed(shape), strict=False))


def spare_axes(*shapes: Shape) -> int:
    """How many leading axes of size 1 the Mats drop: the batch axis, and more if the rank is still too high."""
    rank = len(shapes[0])
    ones = sum(1 for _ in itertools.takewhile(lambda sizes: set(sizes) == {1}, zip(*shapes, strict=True)))
    return max(min(ones, rank - 1, max(1, rank - MOST_AXES)), 0)


def mat_shape(shape: Shape) -> Shape:
    """Without a batch of 1, and with the first axes merged if there are still too many."""
    shape = shape[spare_axes(shape) :] or (1,)
    return shape if len(shape) <= MOST_AXES else (product_of(shape[: 1 - MOST_AXES]), *shape[1 - MOST_AXES :])
