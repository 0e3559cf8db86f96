"""Python treats a 0-d tensor in an index as a number, but TorchScript does not.

So `x[i]` would be a view where it was a copy, and `x[i, :, j]` could put the axes of `j` in another place.
"""

from __future__ import annotations

import torch

from unjit.passes.analysis.strides import Demands
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value
from unjit.passes.ir.schemas import make_op
from unjit.passes.ir.types import TENSOR, Type, list_of

_READS = ("aten::index.Tensor", "aten::index.Tensor_hacked_twin")
_WRITES = ("aten::index_put_", "aten::index_put_.hacked_twin")
_INDICES = list_of(Type("Optional", (TENSOR,)))


def keep_tensor_indices(method: Method, context: Context) -> int:
    """Clone `x[i]` where a view would behave differently. Where axes could move, avoid the subscript syntax."""
    demands, count = Demands(method, context), 0
    for op in method.walk(*_READS, *_WRITES):
        indices = op.args["indices"]
        if type(indices) is not tuple:
            continue
        places = [at for at, index in enumerate(indices) if index is not None]
        numbers = [at for at in places if _may_be_a_number(indices[at], context)]
        if numbers and _may_move_axes(places, numbers):
            listed = Op("prim::ListConstruct", {"items": indices}, [_INDICES]).insert_before(op)
            op.set("indices", listed.result)
            count += 1
        elif op.kind in _READS and places == numbers and not demands.may_skip_copy(op.result, op.args["self"], op):
            copy = make_op("aten::clone", None).insert_after(op)
            op.result.replace_with(copy.result)
            copy.set("self", op.result)
            op.result.name, copy.result.rank = None, op.result.rank
            count += 1
    return count


def _may_be_a_number(index: Arg, context: Context) -> bool:
    if isinstance(index, Value) and index.rank:
        return False
    return 0 in context.shapes.ranks(index) and context.shapes.dtype(index) is not torch.bool


def _may_move_axes(places: list[int], numbers: list[int]) -> bool:
    """Whether dropping the numbers may reorder the result. Indexed axes move to the front unless they are adjacent."""
    return places[-1] - places[0] >= len(places) and (places[0] > 0 or 0 in numbers)
