"""What each op of the small set computes, in torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.ir.limit import SIZED_BY_VALUES, Limit
from unjit.passes.ir.sizes import Size, Term, mapped, substituted
from unjit.passes.small import make
from unjit.passes.small.expansions import EXPANSIONS
from unjit.passes.small.graph import Node, in_order
from unjit.passes.small.resampling import resized

Compute = Callable[
    [Node, Node, Sequence[Tensor]], Tensor
]  # takes a node, the same node with concrete sizes, and its operands


def computed(node: Node, operands: Sequence[Tensor]) -> Tensor:
    """Compute one node, whose sizes must be fixed."""
    return FUNCTIONS[node.op](node, *operands)


def evaluate(
    outputs: Sequence[Node],
    given: Mapping[Node, Tensor],
    compute: Compute = lambda _, node, operands: computed(node, operands),
    instead: Mapping[Node, Node] | None = None,
) -> list[Tensor]:
    """Compute the outputs. `given` holds the inputs, which fix the free sizes. `instead` replaces some nodes."""
    others = instead or {}
    known: dict[Any, Any] = {}
    lengths = {
        size.term: length
        for node, tensor in given.items()
        for size, length in zip(node.shape, tensor.shape, strict=True)
        if isinstance(size, Size)
    }

    def length_of(leaf: Term) -> int:
        if leaf not in lengths:
            raise Limit(SIZED_BY_VALUES)
        return lengths[leaf]

    def at_these_sizes(node: Node) -> Node:
        shape, attrs = mapped(lambda number: substituted(number, length_of, known), (node.shape, node.attrs))
        return replace(node, shape=shape, attrs=attrs)

    def sources(node: Node) -> tuple[Node, ...]:
        return (others[node],) if node in others else node.inputs

    values, nodes = dict(given), in_order(outputs, given.__contains__, sources)
    readers = Counter([*outputs, *(source for node in nodes for source in sources(node))])
    for node in nodes:
        operands = [values[source] for source in sources(node)]
        if node in others:
            values[node] = operands[0].to(node.dtype).reshape(make.fixed(at_these_sizes(node).shape))
        elif node.op in FUNCTIONS:
            values[node] = compute(node, at_these_sizes(node), operands)
        elif node.op in EXPANSIONS:
            fixed = {Node("input", (), tuple(x.shape), x.dtype): x for x in operands}
            (values[node],) = evaluate(
                [EXPANSIONS[node.op](replace(at_these_sizes(node), inputs=tuple(fixed)), *fixed)], fixed, compute
            )
        else:
            raise Limit(f"it has no {node.op}")
        readers.subtract(sources(node))
        for source in sources(node):
            if not readers[source]:
                values.pop(source, None)
    return [values[node] for node in outputs]


def _plain(function: Callable[..., Tensor], *attributes: str) -> Callable[..., Tensor]:
    return lambda node, *inputs: function(*inputs, *(node[name] for name in attributes))


def _from_last(amounts: make.Amounts) -> list[int]:
    return [int(amount) for pair in reversed(amounts) for amount in pair]


def _pad(node: Node, x: Tensor) -> Tensor:
    if node["mode"] == "constant":
        return F.pad(x, _from_last(node["amounts"]), value=node["value"])
    for axis, pair in enumerate(node["amounts"]):
        places = F.pad(torch.arange(x.size(axis), dtype=torch.float64)[None], pair, node["mode"])
        x = x.index_select(axis, places[0].long())
    return x


def _spatial(name: str, node: Node) -> Any:
    return getattr(F, f"{name}{node.rank - 2}d")


def _conv(node: Node, x: Tensor) -> Tensor:
    x = F.pad(x, _from_last(node["padding"]))
    return _spatial("conv", node)(x, node["weight"], node["bias"], node["stride"], 0, node["dilation"], node["groups"])


def _conv_transpose(node: Node, x: Tensor) -> Tensor:
    weight = node["weight"].unflatten(0, (node["groups"], -1)).transpose(1, 2).flatten(0, 1)
    convolve = _spatial("conv_transpose", node)
    return convolve(x, weight, node["bias"], node["stride"], 0, 0, node["groups"], node["dilation"])


def _pool(node: Node, x: Tensor) -> Tensor:
    return _spatial(node.op, node)(
        F.pad(x, _from_last(node["padding"]), value=-torch.inf), node["kernel"], node["stride"]
    )


def _top_k(node: Node, x: Tensor) -> Tensor:
    axis = node["axis"]
    return x.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, int(node.shape[axis]))


def _survivors(node: Node, boxes: Tensor) -> Tensor:
    areas, kept, waiting = (boxes[:, 2:] - boxes[:, :2]).prod(1), torch.zeros(len(boxes)), torch.arange(len(boxes))
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        sides = boxes[waiting, 2:].minimum(boxes[best, 2:]) - boxes[waiting, :2].maximum(boxes[best, :2])
        shared, kept[best] = sides.relu().prod(1), 1
        waiting = waiting[~(shared / (areas[waiting] + areas[best] - shared) > node["overlap"])]
    return kept


def _prod(node: Node, x: Tensor) -> Tensor:
    for axis in node["axes"]:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "constant": lambda node: node["data"],
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": _plain(torch.permute, "order"),
    "slice": lambda node, x: x[tuple(slice(kept.start, kept.stop, kept.step) for kept in node["spans"])],
    "pad": _pad,
    "number": lambda node: torch.tensor(node["value"], dtype=node.dtype),
    "arange": lambda node: torch.arange(node.shape[0]),
    "dimension": lambda node, x: torch.tensor([x.size(node["axis"])]),
    "ones": lambda node: torch.ones(node.shape),
    "exact_div": _plain(torch.div),
    "concat": lambda node, *parts: torch.cat(parts, node["axis"]),
    "expand": lambda node, x: x.expand(node.shape),
    "flip": lambda node, x: x.flip(node["axis"]),
    "take": lambda node, x, indices: x.index_select(node["axis"], indices.long()),
    "gather": lambda node, x, indices: x.gather(node["axis"], indices.long()),
    **dict.fromkeys(("top_k", "any top_k"), _top_k),
    "survivors": _survivors,
    "cast": lambda node, x: x.to(node.dtype),
    **{op: _plain(getattr(torch, op, None) or getattr(F, op)) for op in (*make.UNARY, *make.BINARY, *make.COMPARISONS)},
    "gelu": _plain(F.gelu),
    "gelu_tanh": lambda node, x: F.gelu(x, approximate="tanh"),
    "leaky_relu": _plain(F.leaky_relu, "slope"),
    "elu": _plain(F.elu, "alpha"),
    "clip": _plain(torch.clamp, "low", "high"),
    "where": _plain(torch.where),
    "quantize": lambda node, x: node["grid"].rounded(x),
    "integer rows": lambda node, ids: node["table"][ids.long()].float(),
    "bounded": lambda node, x: x,
    **dict.fromkeys(make.REDUCTIONS, lambda node, x: getattr(x, node.op)(node["axes"], keepdim=True).to(node.dtype)),
    "prod": _prod,
    "argmax": lambda node, x: x.argmax(node["axis"], keepdim=True),
    "softmax": _plain(torch.softmax, "axis"),
    "cumsum": lambda node, x: x.cumsum(node["axis"], dtype=node.dtype),
    "normalize": lambda node, x: F.layer_norm(x, x.shape[-1:], node["weight"], node["bias"], node["epsilon"]),
    "linear": _plain(F.linear, "weight", "bias"),
    "matmul": _plain(torch.matmul),
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    "resize": lambda node, x: resized(node, x, node.shape[2:], node["scales"]),
}
