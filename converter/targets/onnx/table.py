"""The small op set as ONNX's ops. A row corrects onnxruntime's kernel where it differs from torch's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from unjit.converter.targets.onnx import arithmetic, checks, control, layers, layout, quantized, special
from unjit.converter.targets.onnx.model import Model, Row
from unjit.passes.small import make
from unjit.passes.small.graph import Node

_WIDER = dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32)
_WIDER |= dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)


def _widened(row: Row, out: Model, node: Node) -> str | Node:
    """Runtimes can move any dtype about, but have few kernels that compute with a narrow one."""
    kept = int(node.op == "where")
    if not any(x.dtype in _WIDER for x in node.inputs[kept:]):
        return row(out, node)

    def wider(x: Any) -> Any:
        return x.to(_WIDER.get(x.dtype, x.dtype))

    inputs = (*node.inputs[:kept], *(make.cast(x, _WIDER.get(x.dtype, x.dtype)) for x in node.inputs[kept:]))
    dtype = node.dtype if node.op in make.COMPARISONS else _WIDER.get(node.dtype, node.dtype)
    attrs = {
        name: pytree.tree_map_only(Tensor, wider, value) if name in make.WEIGHTS else value
        for name, value in node.attrs.items()
    }
    return make.cast(replace(node, inputs=inputs, dtype=dtype, attrs=attrs), node.dtype)


_COMPUTING = {**arithmetic.ROWS, **layers.ROWS, **special.ROWS, "pad": layout.pad, "bounded": checks.bounded}

TABLE: dict[str, Row] = {
    **layout.ROWS,
    **control.ROWS,
    **quantized.ROWS,
    **{op: partial(_widened, row) for op, row in _COMPUTING.items()},
    "nonzero": lambda out, node: out.add("NonZero", *node.inputs),
}
