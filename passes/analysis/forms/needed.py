"""Finds the ops that certainly run when their block does.

TorchScript may drop the other ops as dead code, so they prove nothing about their operands.
"""

from __future__ import annotations

from typing import NamedTuple

from unjit.passes.ir import Arg, Block, Method, Op, Value, builtins, leaves, traits


class Needs(NamedTuple):
    ops: set[Op]
    values: set[Value]  # including those defined outside the block


def always_raises(block: Block) -> bool:
    return any(op.kind == "prim::RaiseException" for op in block.ops)


class Needed:
    """Finds and caches the `Needs` of blocks. A container counts as needed only if all its items are."""

    def __init__(self) -> None:
        self._found: dict[tuple[Block, tuple[bool, ...]], Needs] = {}

    def of(self, block: Block, wanted: tuple[bool, ...]) -> Needs:
        """`wanted` says which of the block's results are needed."""
        if (block, wanted) not in self._found:
            needs = Needs(set(), set())
            _add(needs, tuple(result for result, is_wanted in zip(block.results, wanted, strict=True) if is_wanted))
            for op in reversed(block.ops):
                self._visit(op, needs)
            self._found[block, wanted] = needs
        return self._found[block, wanted]

    def _visit(self, op: Op, needs: Needs) -> None:
        wanted = tuple(result in needs.values for result in op.results)
        if isinstance(op.callee, Method):
            inner = self.of(op.callee.body, wanted).values
            pairs = zip(op.callee.keywords, op.callee.body.params, strict=True)
            _add(needs, tuple(op.args.get(name) for name, param in pairs if param in inner))
        elif op.kind in ("prim::If", "prim::With"):
            ending = [self.of(block, wanted).values for block in op.blocks if not always_raises(block)]
            needs.values.update(set.intersection(*ending) if ending else ())
            if len(ending) < len(op.blocks):
                _add(needs, op.args.get("condition"))
        elif any(wanted) and not op.blocks:
            needs.ops.add(op)
            reads_all = traits.is_dispatched(op.kind) or op.kind.endswith("Construct") or op.kind == "prim::CallLayer"
            _add(needs, tuple(arg for arg in op.operands if reads_all or _is_made_whole(arg)))


def _is_made_whole(arg: Arg) -> bool:
    """Whether `arg` is not a container, or is one that a single tensor op returns, as `split` does."""
    if not arg.type.items:
        return True
    op = arg.op if isinstance(arg, Value) else None
    return op is not None and traits.is_trusted(op.kind) and not builtins.is_builtin(op.kind)


def _add(needs: Needs, arg: Arg) -> None:
    needs.values.update(leaf for leaf in leaves(arg) if isinstance(leaf, Value))
