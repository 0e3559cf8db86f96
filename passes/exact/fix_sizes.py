"""Replace computed sizes by the example's sizes, and reject inputs of other sizes or dtypes.

    before:  x.view(x.size(0), -1)
    after:   require_tensor(x, (8, 3, 4), torch.float32, "x");  x.view(8, -1)

A size that depends on data, as after `nonzero`, or on a branch or a loop, stays computed.

The check is the op `unjit::guard(tensor, shape, dtype, name)`, or for a container of tensors
`unjit::guard(tensors, expected, name)`, with pairs of a key and a shape and dtype, or of a key and further pairs.
"""

import math

from unjit.passes.analysis.effects import GUARD
from unjit.passes.context import Context
from unjit.passes.ir import Method, Op, traits
from unjit.passes.ir.types import TENSOR


def fix_sizes(method: Method, context: Context) -> int:
    fixed = 0
    for op in method.walk():
        sizes = context.shapes.sizes(op.operands[0]) if traits.is_size_query(op.kind) else None
        if sizes is not None and (answer := _answer(op, sizes)) is not None:
            fixed += context.replace_with_literal(op, answer)
    if method is context.program.root.methods.get("forward"):
        for index, outline in reversed(context.shapes.fixed_inputs.items()):
            param = method.body.params[index]
            if param.type == TENSOR:
                args = {"tensor": param, "shape": outline[0], "dtype": outline[1]}
            else:
                args = {"tensors": param, "expected": outline}
            guard = Op(GUARD, args | {"name": method.keywords[index]}, types=())
            method.body.link(guard, None, method.body.first)
            fixed += 1
    return fixed


def _answer(query: Op, sizes: tuple[int | None, ...]) -> int | tuple[int, ...] | None:
    if query.kind in ("aten::size.int", "aten::len.Tensor"):
        dim = query.args.get("dim", 0)
        return sizes[dim] if type(dim) is int and -len(sizes) <= dim < len(sizes) else None
    known = tuple(size for size in sizes if size is not None)
    if len(known) < len(sizes):
        return None
    if query.kind == "aten::dim":  # a proven rank is not enough: its proof may rest on this very rank check
        return len(known)
    return math.prod(known) if query.kind == "aten::numel" else known
