"""Supports sizes that depend on tensor values, on runtimes that do not.

    before:  boxes[scores > 0.5]  has the shape (n, 4)
    after:   it has the shape (len(boxes), 4), and a count says that its first n rows are valid

Such an axis gets its capacity: the greatest length that it could have. The elements past its count are filler, which
the rules here keep out of every sum, sort and index. No tensor is then empty, and an accelerator sees fixed sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from unjit.passes.fitting.demands import ELEMENTWISE
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.guards import bounds_of, is_certain
from unjit.passes.ir.limit import READS_VALUES, SIZED_BY_VALUES, Limit
from unjit.passes.ir.sizes import LEAF, Dim, Size, Term, apply, least, leaves_in, most, product_of, value_of
from unjit.passes.small import make, numbers, ordering
from unjit.passes.small.graph import Graph, Node, Obstacle, Refusal, Shape, Span, in_order, stamp
from unjit.passes.small.make import add, binary, mul, sub

_ROUNDS = 32  # rounds of an NMS that is built from other ops
_EACH_ALONE = {*ELEMENTWISE, *make.COMPARISONS, *make.BITWISE, "expand", "quantize"}
_BY_ROWS = {"linear": -1, "normalize": -1, "Fourier transform": 1, "grid_sample": 1, "roi_align": 1, "resize": 1}
_BY_ROWS |= dict.fromkeys(("conv", "conv_transpose", "max_pool", "avg_pool", "pixel_shuffle"), 1)


class Padded(NamedTuple):
    graph: Graph  # its outputs are the model's, then the counts if there are any, then the `tests`
    counted: list[list[list[int]]]  # for each model output: pairs of a padded axis and the index of its count
    tests: int  # the number of outputs that exist only to reject what the source rejects


def depends_on_values(*sizes: Any) -> bool:
    return any(leaf.from_data for leaf in leaves_in(sizes))


def with_capacities(graph: Graph, kernels: Kernels) -> Padded:
    """Pad each data-dependent axis to its capacity. Raises a `Refusal` if a size has no bound or an op no rule."""
    padding = _Padding(graph, kernels)
    if not any(leaf.from_data for leaf in graph.readings):
        return Padded(graph, [[] for _ in graph.outputs], 0)
    for leaf, reading in graph.readings.items():
        if leaf.from_data:
            padding.read(leaf, reading)
    outputs = list(map(padding.node, graph.outputs))
    sizes = list(dict.fromkeys(size for node in graph.outputs for size in node.shape if depends_on_values(size)))
    counted = [[[at, sizes.index(size)] for at, size in enumerate(x.shape) if size in sizes] for x in graph.outputs]
    if sizes:
        outputs.append(stamp(make.concat(list(map(padding.count, sizes)), 0), outputs[-1].origin))
    tests = [
        padding.node(stamp(_never(make.cast(apply("not", guard.condition), torch.bool)), guard.origin))
        for guard in graph.guards.listed()
        if guard.condition.from_data
    ]
    readings = {leaf: node for leaf, node in graph.readings.items() if not leaf.from_data}
    return Padded(replace(graph, outputs=outputs + tests, readings=readings), counted, len(tests))


def _never(truth: Node, case: str = "values at which the source raises an error") -> Node:
    """A node of zeros, which rejects the call if any element of `truth` is true."""
    return make.bounded(make.cast(truth, torch.int64), 0, 0, case)


class _Padding:
    def __init__(self, graph: Graph, kernels: Kernels) -> None:
        self._guards, self._kernels = graph.guards, kernels
        self._nodes: dict[Node, Node] = {}
        self._capacities: dict[Term, Dim] = {}
        self._readings: dict[Term, Node] = {}
        self._rules: dict[str, Callable[..., Node]] = {
            **dict.fromkeys(_EACH_ALONE, self._each_alone),
            **dict.fromkeys(_BY_ROWS, self._by_rows),
            **dict.fromkeys(("transpose", "take", "gather", "arange"), self._same),
            **dict.fromkeys(("floor_divide", "remainder"), self._divided),
            "cumsum": lambda old, x: self._same(old, self._filled(old, x, 0)),
            **dict.fromkeys(make.REDUCTIONS, self._reduce),
            **dict.fromkeys(("argmax", "top_k", "softmax"), self._ranked),
            **{op: getattr(self, f"_{op}") for op in ("reshape", "slice", "pad", "concat", "flip", "matmul")},
            **{op: getattr(self, f"_{op}") for op in ("number", "bounded", "scatter", "nonzero", "nms")},
        }

    def read(self, leaf: Term, reading: Node) -> None:
        """Lower the node that gives this leaf its value. For an axis, that sets both its count and its capacity."""
        if reading.op == "dimension" and leaf in leaves_in(reading.inputs[0].shape):
            self.node(reading.inputs[0])
        else:
            self._readings[leaf] = self.node(reading)

    def node(self, node: Node) -> Node:
        for old in in_order([node], skip=self._nodes.__contains__):
            inputs = tuple(self._nodes[x] for x in old.inputs)
            self._guards.origin = old.origin
            try:
                if not depends_on_values(old.shape, old.attrs, [x.shape for x in old.inputs]):
                    new = replace(old, inputs=inputs) if inputs else old
                elif old.op in self._rules:
                    new = self._rules[old.op](old, *inputs)
                else:
                    raise Limit(SIZED_BY_VALUES)
            except Limit as limit:
                raise Refusal(old.attrs.get("obstacle") or Obstacle.of(old.origin, limit)) from None
            self._nodes[old] = stamp(new, old.origin)
        return self._nodes[node]

    def count(self, size: Dim) -> Node:
        if not isinstance(size, Size) or not size.from_data:
            return make.full([1], size, torch.int64)
        if size.term and size.term.op not in (LEAF, "min", "max", "floordiv"):
            return self.node(numbers.computed(size, {}, self.count))
        return numbers.computed(size, self._readings, self.count)

    def _capacity(self, size: Dim) -> Dim:
        if (found := self._at_most(size)) is None:
            raise Limit(f"{SIZED_BY_VALUES}, and has no bound")
        return found

    def _at_most(self, size: Dim) -> Dim | None:
        if not isinstance(size, Size) or not size.from_data:
            return size
        if not (term := size.term):
            parts = [self._part_at_most(product, factor) for product, factor in size.parts.items()]
            return None if None in parts else sum(parts)  # type: ignore[arg-type]
        limits = [each for each in map(self._at_most, term.args * (term.op in ("min", "max"))) if each is not None]
        if len(limits) > (term.op == "max"):
            return functools.reduce(least if term.op == "min" else most, limits)
        if term.op == "floordiv" and isinstance(term.args[1], int) and (above := self._at_most(term.args[0])):
            return above // term.args[1]
        return self._capacities.get(term)

    def _part_at_most(self, product: Sequence[Term], factor: int) -> Dim | None:
        terms = list(map(value_of, product))
        if not depends_on_values(terms):
            return product_of(terms) * factor
        limits = list(map(self._at_most, terms))
        if min(bounds_of(term)[0] for term in terms) < 0 or (factor > 0 and None in limits):
            return None
        return product_of(limits) * factor if factor > 0 else 0  # type: ignore[arg-type]

    def _shape(self, old: Node) -> Shape:
        return tuple(map(self._capacity, old.shape))

    def _counts(self, old: Node, new: Node, axes: Sequence[int] | None = None) -> Node | None:
        """A mask that is true at the valid elements along these axes (by default all). None if there is no filler."""
        own = [at for at in (range(old.rank) if axes is None else axes) if depends_on_values(old.shape[at])]
        tests = [ordering.holds("lt", make.places_along(new, at), self.count(old.shape[at])) for at in own]
        return binary("gt", functools.reduce(mul, tests), 0) if tests else None

    def _filled(self, old: Node, new: Node, fill: make.Operand, axes: Sequence[int] | None = None) -> Node:
        counts = self._counts(old, new, axes)
        return make.where(counts, new, make.cast(fill, new.dtype)) if counts else new

    def _same(self, old: Node, *inputs: Node) -> Node:
        return replace(old, inputs=inputs, shape=self._shape(old))

    def _each_alone(self, old: Node, *inputs: Node) -> Node:
        """Lower an elementwise op. Operands are padded first, since equal counts may have different capacities."""
        shape, fitted = self._shape(old), []
        for before, x in zip(old.inputs, inputs, strict=True):
            sizes = zip(before.shape, x.shape, shape, strict=True)
            fitted.append(make.pad(x, [(0, wanted - own if size != 1 else 0) for size, own, wanted in sizes]))
        return self._same(old, *fitted)

    def _divided(self, old: Node, x: Node, divisor: Node) -> Node:
        """Lower an integer division. The divisor's filler becomes 1, so that a zero there does not reject the call."""
        result = self._each_alone(old, x, divisor)
        return replace(result, inputs=(result.inputs[0], self._filled(old.inputs[1], result.inputs[1], 1)))

    def _by_rows(self, old: Node, *inputs: Node) -> Node:
        if depends_on_values([x.shape[_BY_ROWS[old.op] :] for x in (old, *old.inputs)]) or old.attrs.get("axis") == 0:
            raise Limit(SIZED_BY_VALUES)
        return self._same(old, *inputs)

    def _number(self, old: Node) -> Node:
        if old.dtype == torch.float64:  # arithmetic on Python floats, which needs float64
            raise Limit(READS_VALUES)
        value = old["value"]
        number = self.count(value) if isinstance(value, Size) else self._readings[value]
        return make.reshape(make.cast(number, old.dtype), ())

    def _bounded(self, old: Node, x: Node) -> Node:
        low, high = old["low"], old["high"]
        if depends_on_values(low, high):
            is_outside = add(ordering.holds("lt", x, self.count(low)), ordering.holds("gt", x, self.count(high)))
            zeros = _never(binary("gt", self._filled(old, is_outside, 0), 0), "an index outside its axis")
            x, low, high = add(x, make.reshape(zeros, x.shape)), -self._capacity(-low), self._capacity(high)
        return make.bounded(self._filled(old, x, most(low, 0)), low, high, old["case"])

    def _reshape(self, old: Node, x: Node) -> Node:
        (source,), shape = old.inputs, self._shape(old)
        theirs, ours = (
            [product_of(own[:at]) for at, size in enumerate(own) if depends_on_values(size)]
            for own in (source.shape, old.shape)
        )
        if theirs == ours and product_of(shape) == product_of(x.shape):  # the filler stays at the end of each axis
            return make.reshape(x, shape)
        rest, places = make.cast(0, torch.int64), make.cast(0, torch.int64)
        for at, size in enumerate(old.shape):
            rest = add(mul(rest, self.count(size)), make.places_along(replace(old, shape=shape), at))
        for at, size in reversed(list(enumerate(source.shape))):
            length = binary("maximum", self.count(size), 1)
            own = binary("minimum", binary("remainder", rest, length), x.shape[at] - 1)
            places, rest = add(places, mul(own, product_of(x.shape[at + 1 :]))), binary("floor_divide", rest, length)
        return make.reshape(make.take(make.reshape(x, [product_of(x.shape)]), 0, places), shape)

    def _at(self, x: Node, axis: int, places: Node) -> Node:
        return make.take(x, axis, binary("minimum", binary("maximum", places, 0), x.shape[axis] - 1))

    def _slice(self, old: Node, x: Node) -> Node:
        for axis, (span, length) in enumerate(zip(old["spans"], self._shape(old), strict=True)):
            stop = Span(span.start, length, span.step).stop
            if not depends_on_values(span.start) and is_certain("le", stop, x.shape[axis]):
                x = make.part(x, axis, span.start, length, span.step)
            else:
                x = self._at(x, axis, add(mul(make.arange(length), span.step), self.count(span.start)))
        return x

    def _flip(self, old: Node, x: Node) -> Node:
        axis = old["axis"]
        return self._at(x, axis, sub(self.count(old.shape[axis] - 1), make.arange(x.shape[axis])))

    def _pad(self, old: Node, x: Node) -> Node:
        axes = [axis for axis, pair in enumerate(old["amounts"]) if any(pair)]
        is_plain = old["mode"] == "constant" or not depends_on_values([old.shape[axis] for axis in axes])
        if not is_plain or depends_on_values([before for before, _ in old["amounts"]]):
            raise Limit(SIZED_BY_VALUES)
        sizes = zip(old["amounts"], x.shape, self._shape(old), strict=True)
        amounts = [(before, wanted - own - before) for (before, _), own, wanted in sizes]
        return make.pad(self._filled(old.inputs[0], x, old["value"], axes), amounts, old["mode"], old["value"])

    def _concat(self, old: Node, *parts: Node) -> Node:
        axis, whole = old["axis"], make.concat(parts, old["axis"])
        if not depends_on_values([x.shape[axis] for x in old.inputs[:-1]]):
            return whole
        counts = make.concat([self.count(x.shape[axis]) for x in old.inputs], 0)
        gaps = sub(make.concat([self.count(x.shape[axis]) for x in parts], 0), counts)
        places = make.reshape(make.arange(self._shape(old)[axis]), (-1, 1))
        is_behind = make.cast(binary("ge", places, make.along("cumsum", counts, 0)), torch.int64)
        return self._at(whole, axis, make.reshape(add(places, make.reduce("sum", mul(is_behind, gaps), [1])), [-1]))

    def _lowest(self, old: Node, x: Node, axes: Sequence[int], op: str = "amin") -> Node:
        """Set the filler to a value no greater than any element. It loses ties, since it comes later."""
        return self._filled(old, x, make.reduce(op, self._filled(old, x, 0, axes), axes), axes)

    def _reduce(self, old: Node, x: Node) -> Node:
        (source,), axes = old.inputs, old["axes"]
        if old.op in ("amax", "amin"):
            return self._same(old, self._lowest(source, x, axes, "amin" if old.op == "amax" else "amax"))
        result = make.reduce(
            "prod" if old.op == "prod" else "sum", self._filled(source, x, old.op == "prod", axes), axes
        )
        return make.div(result, self.count(product_of(source.shape[at] for at in axes))) if old.op == "mean" else result

    def _ranked(self, old: Node, x: Node) -> Node:
        (source,), axis = old.inputs, old["axis"]
        if old.op == "softmax":
            return self._same(old, self._filled(source, x, -math.inf, [axis]))
        x = self._lowest(source, x if x.dtype.is_floating_point else make.cast(x, torch.int64), [axis])
        x = self._filled(source, x, sub(sub(x, make.unary("abs", x)), 1), [axis])  # a kernel may break a tie either way
        return self._same(
            old, make.pad_axis(x, axis, (0, most(self._shape(old)[axis] - x.shape[axis], 0)), "replicate")
        )

    def _matmul(self, old: Node, first: Node, second: Node) -> Node:
        axes = [old.rank - 1], [old.rank - 2]
        return make.matmul(*map(self._filled, old.inputs, (first, second), (0, 0), axes))

    def _scatter(self, old: Node, x: Node, indices: Node, values: Node) -> Node:
        """Lower a scatter. The filler is written to an extra position, which is then cut off."""
        axis, size = old["axis"], x.shape[old["axis"]]
        values = make.pad(values, [(0, wanted - own) for own, wanted in zip(values.shape, indices.shape, strict=True)])
        indices, values = self._filled(old.inputs[1], indices, size), self._filled(old.inputs[1], values, 0)
        return make.part(make.scatter(make.pad_axis(x, axis, (0, 1)), axis, indices, values, old["how"]), axis, 0, size)

    def _chosen(self, length: Dim, truths: Node) -> Node:
        assert isinstance(length, Size) and length.term
        places, self._readings[length.term] = ordering.true_places(truths)
        self._capacities[length.term] = truths.shape[0]
        stamp(self._readings[length.term], self._guards.origin)
        return places

    def _nonzero(self, old: Node, x: Node) -> Node:
        flat = make.reshape(self._filled(old.inputs[0], make.cast(x, torch.int64), 0), [product_of(x.shape)])
        places, rows = self._chosen(old.shape[1], flat), []
        for size in reversed(x.shape[1:]):
            rows.append(binary("remainder", places, size))
            places = binary("floor_divide", places, size)
        return make.concat([make.with_rank(row, 2) for row in (places, *reversed(rows))], 0)

    def _nms(self, old: Node, boxes: Node, scores: Node) -> Node:
        """Lower an NMS. The filler becomes copies of the best box, which a kernel suppresses at once."""
        source, count = old.inputs[1], least(scores.shape[0], boxes.shape[0])
        order = make.top_k(self._lowest(source, scores := make.part(scores, 0, 0, count), [0]), 0, count)
        boxes = make.take(boxes, 0, self._filled(source, order, make.part(order, 0, 0, 1)))
        if self._kernels.suppresses:
            kept = Node("survivors", (boxes,), (count,), torch.float32, {"overlap": old["overlap"]})
        else:
            kept = ordering.survivors(boxes, old["overlap"], _ROUNDS)
        return make.take(order, 0, self._chosen(old.shape[0], binary("gt", self._filled(source, kept, 0), 0.5)))
