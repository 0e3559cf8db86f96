"""Rely on the example's sizes, and reject any others.

    before:  x.view(x.size(0), -1)
    after:   require_shape(x, (8, 3, 4), "x");  x.view(8, -1)

A size that depends on data, as after `nonzero`, or on a branch or a loop, stays computed.

The check is the op `unjit::guard(tensor, shape, name)`, or for a container of tensors
`unjit::guard(tensors, shapes, name)`, with pairs of a key and a shape.
"""

import math

from passes import traits
from passes.context import Context
from passes.effects import GUARD
from passes.ir import Method, Op
from passes.types import TENSOR


def fix_sizes(method: Method, context: Context) -> int:
    fixed = 0
    for op in method.walk():
        sizes = context.shapes.sizes(op.operands[0]) if traits.is_size_query(op.kind) else None
        if sizes is not None and (answer := _answer(op, sizes)) is not None:
            fixed += context.replace_with_literal(op, answer)
    if method is context.program.root.methods.get("forward"):
        for index, shape in reversed(context.shapes.fixed_inputs.items()):
            param, name = method.body.params[index], method.keywords[index]
            names = ("tensor", "shape") if param.type == TENSOR else ("tensors", "shapes")
            guard = Op(GUARD, {names[0]: param, names[1]: shape, "name": name}, types=())
            method.body.link(guard, None, method.body.first)
            fixed += 1
    return fixed


def _answer(query: Op, sizes: tuple[int | None, ...]) -> int | tuple[int, ...] | None:
    if query.kind == "aten::dim":
        return len(sizes)
    if query.kind in ("aten::size.int", "aten::len.Tensor"):
        dim = query.args.get("dim", 0)
        return sizes[dim] if type(dim) is int and -len(sizes) <= dim < len(sizes) else None
    known = tuple(size for size in sizes if size is not None)
    if len(known) < len(sizes):
        return None
    return math.prod(known) if query.kind == "aten::numel" else known
