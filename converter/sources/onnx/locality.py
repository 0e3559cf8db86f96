"""Give each module its own copy of the ops that an exporter shared, and name the values passed between modules."""

from __future__ import annotations

import re
from collections import defaultdict

import torch

from unjit.converter.sources.flat.paths import Path
from unjit.passes.ir import Arg, Attribute, Block, Op, Value
from unjit.passes.ir.types import TENSOR

_BYTES = (torch.int8, torch.uint8)
_VIEWS = ("aten::reshape", "aten::transpose.int", "aten::permute")


def weightless_ops(block: Block) -> set[Op]:
    """The ops whose results depend on no weight's values: those that compute masks, positions and sizes."""
    found: set[Op] = set()

    def is_weightless(operand: Value | Attribute) -> bool:
        if isinstance(operand, Attribute):
            is_matrix = operand.value.dim() > 1 and (operand.value.is_floating_point() or operand.value.dtype in _BYTES)
            return operand.role != "parameter" and not is_matrix
        return operand.op is None or operand.op in found

    for op in block.ops:
        is_plain = not op.blocks and "rand" not in op.kind and op.kind not in ("aten::bernoulli", "aten::multinomial")
        is_plain &= all(result.type.name != "list" for result in op.results)
        if op.kind == "aten::size.int" or (is_plain and all(map(is_weightless, op.operands))):
            found.add(op)
    return found


def repeat_shared_ops(block: Block, paths: dict[Op, Path]) -> None:
    """Where only the first of several like blocks prepares the mask, let each do it, so that they are one class."""
    weightless = weightless_ops(block)
    order = {op: float(index) for index, op in enumerate(block.ops)}
    for op in reversed(block.ops):
        if op not in weightless or op.kind == "aten::size.int" or len(op.results) != 1:
            continue
        own, readers = paths[op], defaultdict[Path, list[Op]](list)
        for user in op.result.users:
            if isinstance(user, Op) and user in order and _pattern(paths[user][: len(own)]) == _pattern(own):
                readers[paths[user][: len(own)]].append(user)
        if own not in readers or len(readers) == 1:
            continue
        for path, users in readers.items():
            first = min(users, key=order.__getitem__)
            while first.previous and len(paths[first]) > len(path) and _in_one_child(path, paths, first):
                first = first.previous
            twin = op.copy({}).insert_before(first)
            order[twin], paths[twin] = order[first] - 1 / len(order), path
            op.result.replace_with(twin.result, users.__contains__)
        if not op.result.users:
            del paths[op]
            op.erase()


def _in_one_child(path: Path, paths: dict[Op, Path], op: Op) -> bool:
    """Whether the op and the one before it stand in the same submodule."""
    assert op.previous
    return paths[op.previous][: len(path) + 1] == paths[op][: len(path) + 1]


def _pattern(path: Path) -> Path:
    return tuple("" if name.isdigit() else name for name in path)


def name_masks(block: Block, paths: dict[Op, Path]) -> None:
    """Name a value after a mask if it is computed from that mask without weights, and passed to another module."""
    weightless, masks = weightless_ops(block), {p: p.name for p in block.params if "mask" in (p.name or "")}
    for op in filter(weightless.__contains__, block.ops):
        name = next(
            (masks[operand] for operand in op.operands if isinstance(operand, Value) and operand in masks), None
        )
        if name and len(op.results) == 1 and op.result.type == TENSOR:
            masks[op.result] = name
            if any(paths.get(user) != paths[op] for user in op.result.users if isinstance(user, Op)):
                op.result.name = op.result.name or name


def name_projections(block: Block) -> None:
    """Where several linear layers read one tensor, as for attention, call each result after its layer."""
    branches: defaultdict[Arg, list[Op]] = defaultdict(list)
    for op in block.walk("aten::linear"):
        if op.layer and not re.search(r"\d", op.layer.name):
            branches[op.args["input"], op.layer.parent].append(op)
    for op in (op for ops in branches.values() if len(ops) > 1 for op in ops):
        assert op.layer
        value: Value | None = op.result
        while value and not value.name:
            views = [user for user in value.users if isinstance(user, Op) and user.kind in _VIEWS]
            value.name = op.layer.name.removesuffix("_proj").removesuffix("_lin")
            value = views[0].result if len(views) == 1 else None
