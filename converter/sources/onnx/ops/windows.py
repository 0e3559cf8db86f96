"""Convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import dataclass

from unjit.converter.runtime import onnx_windows as support
from unjit.converter.runtime.onnx_movement import pool_whole
from unjit.converter.sources.onnx.builder import Builder, Rule, require
from unjit.converter.sources.onnx.ops.movement import torch_pads
from unjit.converter.sources.onnx.terms import Node, reshaped
from unjit.passes.ir import Arg
from unjit.passes.ir.types import INT, TENSOR, list_of


@dataclass
class _Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | None  # all beginnings, then all ends; None if they depend on the input's size

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    @property
    def even_pads(self) -> tuple[int, ...] | None:
        half = len(self.kernel)
        return self.pads[:half] if self.pads and self.pads[:half] == self.pads[half:] else None


def _window(n: Node) -> _Window:
    kernel: tuple[Arg, ...] = n.get("kernel_shape") or n[1].dims[2:]
    require(all(isinstance(size, int) for size in kernel), "whose kernel has no fixed size")
    rank = len(kernel)
    window = _Window(kernel, n.get("strides") or (1,) * rank, n.get("dilations") or (1,) * rank, None)
    mode = n.get("auto_pad")
    if not mode.startswith("SAME"):
        window.pads = (mode != "VALID" and n.get("pads")) or (0,) * 2 * rank
        return window
    dims = (n.x.shape or (None,) * (rank + 2))[2:]
    sizes = [1 if stride == 1 else size for size, stride in zip(dims, window.strides, strict=True)]
    if all(isinstance(size, int) for size in sizes):
        window.pads = tuple(support.same_pads(sizes, window.spans, window.strides, mode == "SAME_LOWER"))  # type: ignore[arg-type]
    return window


def _pads(b: Builder, n: Node, window: _Window) -> Arg:
    if window.pads:
        return window.pads
    sizes = tuple(b.size(n.x, axis + 2) for axis in range(len(window.kernel)))
    args = sizes, window.spans, window.strides, n.get("auto_pad") == "SAME_LOWER"
    (pads,) = b.calls(support.same_pads, [list_of(INT)], *args)
    return tuple(b.prim("Unpack", [INT] * 2 * len(sizes), self=pads))


def _conv(b: Builder, n: Node) -> Arg:
    window = _window(n)
    rank = len(window.kernel)
    require(1 <= rank <= 3, f"over {rank} axes")
    x = n.x if window.even_pads else b.op("pad", n.x, torch_pads(_pads(b, n, window)))
    n.refine([None] * (rank + 2))
    padding = window.even_pads or (0,) * rank
    return b.op(f"conv{rank}d", x, n[1], n.optional(2), window.strides, padding, window.dilations, n.get("group"))


def _conv_transpose(b: Builder, n: Node) -> Arg:
    window, mode = _window(n), n.get("auto_pad")
    rank = len(window.kernel)
    require(1 <= rank <= 3, f"over {rank} axes")
    extra = n.get("output_padding") or (0,) * rank
    if n.get("output_shape") or mode.startswith("SAME"):
        totals = [span + more - stride for span, more, stride in zip(window.spans, extra, window.strides, strict=True)]
        for axis, wanted in enumerate(n.get("output_shape", ())[-rank:]):
            size = n.x.dims[axis + 2]
            require(isinstance(size, int), "with an output_shape, on an input of no fixed size")
            totals[axis] += size * window.strides[axis] - wanted  # type: ignore[operator]
        require(n.get("output_shape") or min(totals) >= 0, "with SAME padding and a stride beyond its kernel")
        starts = [max(total, 0) // 2 if mode == "SAME_UPPER" else (max(total, 0) + 1) // 2 for total in totals]
        window.pads = (*starts, *(total - start for total, start in zip(totals, starts, strict=True)))
    assert window.pads
    # Torch crops both ends alike, and then gives back up to a stride at the end.
    starts, ends = list(window.pads[:rank]), [end - more for end, more in zip(window.pads[rank:], extra, strict=True)]
    padding = tuple(
        max(0, min(start, end + stride - 1)) for start, end, stride in zip(starts, ends, window.strides, strict=True)
    )
    more = tuple(max(0, pad - end) for pad, end in zip(padding, ends, strict=True))
    require(
        all(m < max(s, d) for m, s, d in zip(more, window.strides, window.dilations, strict=True)),
        "with an output size that torch's output_padding cannot give",
    )
    name = f"conv_transpose{rank}d{'.input' * (rank > 1)}"
    x = b.op(name, n.x, n[1], n.optional(2), window.strides, padding, more, n.get("group"), window.dilations)
    crops = [
        *(pad - start for pad, start in zip(padding, starts, strict=True)),
        *(p - m - e for p, m, e in zip(padding, more, ends, strict=True)),
    ]
    return b.op("pad", x, torch_pads(crops)) if any(crops) else x


def _torch_can_pool(n: Node, window: _Window) -> bool:
    if n.get("ceil_mode") and n.x.shape:  # before opset 22, inference counts a last window that runtimes drop
        n.types = [reshaped(type, [*n.x.dims[:2], *[None] * len(window.kernel)]) for type in n.types]
    return len(window.kernel) <= 3 and n.x.dtype.is_floating_point and not n.wants(1)


def _has_small_pads(window: _Window) -> bool:
    return all(2 * pad <= size for pad, size in zip(window.even_pads or (math.inf,), window.kernel, strict=False))


def _max_pool(b: Builder, n: Node) -> Arg:
    window, ceil = _window(n), bool(n.get("ceil_mode"))
    name, shape = f"max_pool{len(window.kernel)}d", (window.kernel, window.strides)
    if _torch_can_pool(n, window) and _has_small_pads(window):
        return b.op(name, n.x, *shape, window.even_pads, window.dilations, ceil)
    pads = _pads(b, n, window)
    if _torch_can_pool(n, window) and not ceil:
        padded = b.op("pad", n.x, torch_pads(pads), "constant", -math.inf)
        return b.op(name, padded, *shape, (0,) * len(window.kernel), window.dilations)
    return b.calls(
        support.max_pool, [TENSOR] * 2, n.x, *shape, window.dilations, pads, ceil, bool(n.get("storage_order"))
    )


def _average_pool(b: Builder, n: Node) -> Arg:
    window, ceil, counts_pads = _window(n), bool(n.get("ceil_mode")), bool(n.get("count_include_pad"))
    shape = window.kernel, window.strides
    if _torch_can_pool(n, window) and _has_small_pads(window) and set(window.dilations) == {1}:
        counts_pads |= not any(window.pads or ())
        return b.op(f"avg_pool{len(window.kernel)}d", n.x, *shape, window.even_pads, ceil, counts_pads)
    is_disputed = ceil and counts_pads and set(window.dilations) != {1}
    require(not is_disputed, "with dilations, ceil_mode and count_include_pad, where ONNX and onnxruntime disagree")
    return b.call(support.average_pool, n.x, *shape, window.dilations, _pads(b, n, window), ceil, counts_pads)


def _global_average_pool(b: Builder, n: Node) -> Arg:
    if n.x.shape is None:
        return b.call(pool_whole, n.x, takes_most=False)
    rank = n.x.rank - 2
    if 1 <= rank <= 3:
        return b.op(f"adaptive_avg_pool{rank}d", n.x, (1,) * rank)
    return b.op("mean.dim", n.x, tuple(range(2, n.x.rank)), True) if rank > 0 else n.x


def _global_max_pool(b: Builder, n: Node) -> Arg:
    if n.x.shape is None:
        return b.call(pool_whole, n.x, takes_most=True)
    return b.op("amax", n.x, tuple(range(2, n.x.rank)), True) if n.x.rank > 2 else n.x


def _col2im(b: Builder, n: Node) -> Arg:
    size, block = b.numbers(n[1]), b.numbers(n[2])
    require(n[1].numel == 2 == n[2].numel, "that does not have exactly two spatial axes")
    pads = n.get("pads") or (0,) * 4
    require(pads[:2] == pads[2:], "with uneven pads")
    return b.op("col2im", n.x, size, block, n.get("dilations") or (1, 1), pads[:2], n.get("strides") or (1, 1))


RULES: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": _global_average_pool,
    "GlobalMaxPool": _global_max_pool,
    "MaxPool": _max_pool,
}
