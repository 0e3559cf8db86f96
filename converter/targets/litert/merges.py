"""LiteRT's GPU accelerator merges some neighbouring operators wrongly. A product with 1 keeps them apart."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unjit.converter.targets.litert.operands import Operand, Operator

# A pad becomes the next operator's own padding, which is zeros in a convolution and is left out in a pool.
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_SWALLOWED_BY = {"PAD": _POOLS, "PADV2": (*_POOLS, "CONV_2D", "DEPTHWISE_CONV_2D", "ADD")}
LOWEST_POOLED = -1e4  # the fill before a max pool, which must fit float16; leaving it out changes nothing


def times_one(x: Operand) -> Operator:
    return Operator("MUL", [x, Operand((), x.dtype, torch.tensor(1.0))], Operand(x.shape, x.dtype), ("Mul", {}))


def kept_apart(operators: Sequence[Operator]) -> list[Operator]:
    producers: dict[Operand, Operator] = {}
    sources: dict[Operand, Operand] = {}  # what each reshape goes back to, since the accelerator drops idle ones
    result = []
    for operator in operators:
        inputs, roots = list(operator.inputs), [sources.get(x, x) for x in operator.inputs]
        for at, root in enumerate(roots):
            is_repeated = operator.kind == "BATCH_MATMUL" and root in roots[:at]  # which stops the process
            if root.dtype == torch.float32 and (is_repeated or _swallows(operator, producers.get(root))):
                result.append(times_one(inputs[at]))
                inputs[at] = result[-1].output
        result.append(operator._replace(inputs=inputs))
        producers[operator.output] = operator
        if operator.kind == "RESHAPE":
            sources[operator.output] = roots[0]
    return result


def _swallows(operator: Operator, pad: Operator | None) -> bool:
    if pad is None or operator.kind not in _SWALLOWED_BY.get(pad.kind, ()):
        return False
    fill = pad.inputs[2].data if pad.kind == "PADV2" else None
    return not (operator.kind == "MAX_POOL_2D" and fill is not None and float(fill) <= LOWEST_POOLED)
