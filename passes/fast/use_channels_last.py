"""Store convolution weights in channels-last order, so that activations stay in that order between layers.

    before:  self.conv2(self.conv1(x)).view(n, -1)
    after:   self.conv2(self.conv1(x)).reshape(n, -1)      with the weights in the other order

The kernels then need not reorder each activation twice. The pass runs only if the convolutions far outnumber the ops
that must copy back to the old order. A tensor that the model returns is converted back. Nothing changes if an op could
observe the new order: an op that reads strides or draws random numbers, or a write after a reshape.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from unjit.passes.analysis.effects import GUARD, LAYOUT
from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Arg, Attribute, Block, Op, Value, leaves, traits
from unjit.passes.ir.schemas import bind, make_op
from unjit.passes.ir.traits import names
from unjit.passes.ir.types import TENSOR

_CONVOLUTIONS = ("aten::conv2d", "aten::conv2d.padding", "aten::conv_transpose2d.input")
_CONVOLUTIONS_PER_COPY = 3
_READ_STRIDES = names("as_strided as_strided_ stride is_contiguous storage_offset view_as view_as_complex resize_ set_")
_COPY_IF_NEEDED = names("view reshape reshape_as flatten ravel contiguous")
_CONTAINERS = ("prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct")


@whole_program
def use_channels_last(context: Context) -> int:
    weights = {
        op: weight
        for each in context.program.methods()
        for op in each.walk(*_CONVOLUTIONS)
        if isinstance(weight := op.args["weight"], Attribute) and _may_reorder(weight, context)
    }
    if not weights:
        return 0
    spread = _Spread(context, weights)
    for public in context.program.root.methods.values():
        spread.visit(public.body)
    returned = [exit for public in context.program.root.methods.values() for exit in spread.exits(public.body)]
    copies = sum(_moves_data(value, context) for value in (*spread.copied, *(value for _, value in returned)))
    if spread.is_noticed or len(weights) < _CONVOLUTIONS_PER_COPY * copies:
        return 0
    for weight in dict.fromkeys(weights.values()):
        reordered = weight.value.detach().to(memory_format=torch.channels_last)
        weight.value = reordered.requires_grad_(weight.value.requires_grad)
    for view in spread.views:
        view.become("aten::reshape", bind("aten::reshape", *view.args.values()))
    for user, value in dict.fromkeys(returned):
        _restore_format(value, user, context)
    return len(weights)


def _may_reorder(weight: Attribute, context: Context) -> bool:
    tensor = weight.value
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided or context.effects.is_written(weight):
        return False
    return all(isinstance(reader, Op) and reader.kind in _CONVOLUTIONS for reader in context.consumers_of(weight))


def _moves_data(value: Value, context: Context) -> bool:
    """Whether making the value contiguous moves any data. After a global pool, for example, it does not."""
    seen = context.shapes.observed(value)
    return seen is None or (len(seen.sizes) > 2 and any(size > 1 for size in seen.sizes[2:]))


def _restore_format(value: Value, user: Op | Block, context: Context) -> None:
    assert value.op is not None
    copy = make_op("aten::contiguous", value)
    if isinstance(user, Op):
        copy.insert_before(user)
    else:
        user.append(copy)
    context.shapes.inherit(copy.result, value)
    user.map_args(lambda leaf: copy.result if leaf is value else leaf)


@dataclass
class _Spread:
    """Tracks which values become channels-last, by visiting the ops in the order in which they run."""

    context: Context
    sources: dict[Op, Attribute]
    reordered: set[Value] = field(default_factory=set)
    views: dict[Op, None] = field(default_factory=dict)
    copied: dict[Value, None] = field(
        default_factory=dict
    )  # inputs of reshapes that may now copy instead of giving a view, or the reverse
    is_noticed: bool = False

    def carries(self, arg: Arg) -> bool:
        return any(leaf in self.reordered for leaf in leaves(arg) if isinstance(leaf, Value))

    def flow(self, sources: tuple[Arg, ...], targets: list[Value]) -> None:
        self.reordered.update(target for source, target in zip(sources, targets, strict=True) if self.carries(source))

    def visit(self, block: Block) -> None:
        for op in block.ops:
            if op.kind == "prim::Call":
                self.flow(tuple(op.args.get(name) for name in op.callee.keywords), op.callee.body.params)
                self.visit(op.callee.body)
                self.flow(op.callee.body.results, op.results)
            elif op.kind == "prim::Loop":
                (body,) = op.blocks
                self.reordered.update(value for value in (*body.params, *op.results) if value.type.is_mutable)
                self.visit(body)
                self.visit(body)  # a second time, since the next iteration's writes follow this one's reshapes
            elif op.blocks:
                for inner in op.blocks:
                    self.visit(inner)
                    self.flow(inner.results, op.results)
            else:
                self.step(op)

    def step(self, op: Op) -> None:
        effects, base = self.context.effects, traits.base_of(op.kind)
        if self.copied and effects.has_effect(op) and effects.may_write(op, tuple(self.copied)):
            self.is_noticed = True
        if op in self.sources:
            self.reordered.add(op.result)
        if not self.carries(tuple(op.operands)) or traits.is_size_query(op.kind):
            return
        is_known = traits.is_trusted(op.kind) or op.kind in (*_CONTAINERS, "prim::Unpack", LAYOUT, GUARD)
        is_random = traits.is_trusted(op.kind) and traits.is_random(op.kind) and effects.has_effect(op)
        self.is_noticed |= not is_known or is_random or base in _READ_STRIDES or op.kind == "aten::view.dtype"
        if base in _COPY_IF_NEEDED:
            self.copied[op.args["self"]] = None
        if op.kind == "aten::view":
            self.views[op] = None
        if base not in names("linear contiguous") or op.args.get("memory_format") == torch.channels_last:
            written = [op.args[name] for name in traits.written_arguments(op.kind) if op.args[name].type != TENSOR]
            self.reordered.update(value for value in (*op.results, *written) if value.type.is_mutable)

    def exits(self, user: Op | Block) -> list[tuple[Op | Block, Value]]:
        """The reordered tensors that a public method returns, each with the block or container that holds it."""
        found: list[tuple[Op | Block, Value]] = []
        for value in leaves(user.results if isinstance(user, Block) else tuple(user.operands)):
            if not self.carries(value):
                continue
            seen = self.context.shapes.observed(value)
            if value.op and value.comes_from(*_CONTAINERS) and value.use_count == 1:
                found += self.exits(value.op)
            elif value.op and seen and seen.is_contiguous():
                found.append((user, value))
            elif not (seen and seen.is_channels_last()):
                self.is_noticed = True
        return found
