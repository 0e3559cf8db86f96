"""Recover the `for` loops that TorchScript lowered to counters.

A `prim::Loop` may gain two arguments here. `range` is (start, stop, step), and the index is then the number in that
range. `over` lists the sequences that are iterated together, and the block takes one more parameter per list.
Containers of modules in `over` add no parameter, or one for the child's name. The body of such a loop refers to the
child at position `start`, which is the first child that the loop visits.
"""

from __future__ import annotations

from unjit.passes.analysis.effects import Effects
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Method, Op, Value, identity
from unjit.passes.ir.traits import written_arguments

_UNLIMITED = 2**63 - 1


def _made_by(arg: Arg, *kinds: str) -> Op | None:
    return arg.op if isinstance(arg, Value) and arg.comes_from(*kinds) else None


def restore_counted_loops(method: Method, context: Context) -> int:
    """Restore a `for` loop with a `break`, which saving turns into a `while` loop with a counter."""
    count = 0
    for loop in method.walk("prim::Loop"):
        body = loop.blocks[0]
        both = _made_by(body.results[0], "aten::__and__.bool")
        below = both and _made_by(both.args["a"], "aten::lt.int")
        step = below and _made_by(below.args["a"], "aten::add.int")
        if loop.args["trips"] is not None or not (both and below and step) or step.args["a"] not in body.params[1:]:
            continue
        index, trips = body.params.index(step.args["a"]), below.args["b"]
        if (step.args["b"], loop.args["carried"][index - 1], body.results[index]) != (1, 0, step.result):
            continue
        if loop.results[index - 1].users or not _is_positive_test(loop.args["condition"], trips):
            continue
        body.params[index].replace_with(body.params[0])
        body.results = (both.args["b"], *body.results[1:index], *body.results[index + 1 :])
        for op in (both, below, step):
            if not op.result.users:
                op.erase()
        del body.params[index], loop.results[index - 1]
        carried = loop.args["carried"]
        loop.become(loop.kind, {"trips": trips, "condition": True, "carried": carried[: index - 1] + carried[index:]})
        count += 1
    return count


def _is_positive_test(condition: Arg, trips: Arg) -> bool:
    if test := _made_by(condition, "aten::gt.int"):
        return bool(identity(test.args["a"]) == identity(trips) and test.args["b"] == 0)
    return condition is True and isinstance(trips, int) and trips > 0


def restore_iterables(method: Method, context: Context) -> int:
    loops = list(method.walk("prim::Loop"))
    for loop in reversed(loops):  # inner loops first, since `effects` does not know the parameters that are added
        if length := _made_by(loop.args["trips"], "aten::__range_length"):
            _restore_range(loop, *length.args.values())
        elif isinstance(loop.args["trips"], int) and (derived := loop.blocks[0].params[0].only_user):
            _, *steps = derived.args.values()
            if derived.kind == "aten::__derive_index" and all(isinstance(number, int) for number in steps):
                _restore_range(loop, steps[0], steps[0] + loop.args["trips"] * steps[1], steps[1])
        else:
            _restore_lists(loop, context.effects)
    return sum("range" in loop.args or "over" in loop.args for loop in loops)


def _restore_range(loop: Op, start: Arg, stop: Arg, step: Arg) -> None:
    index = loop.blocks[0].params[0]
    users = [user for user in index.users if isinstance(user, Op) and user.kind == "aten::__derive_index"]
    if len(users) == len(index.users) and all(tuple(user.args.values()) == (index, start, step) for user in users):
        index.name = None
        for user in users:
            user.replace_with(index)
        loop.set("trips", None)
        loop.set("range", (start, stop, step))


def _restore_lists(loop: Op, effects: Effects) -> None:
    trips, body = loop.args["trips"], loop.blocks[0]
    shortest = _made_by(trips, "prim::min.self_int")
    counts = shortest.args["self"] if shortest else (trips,)
    if listed := _made_by(counts, "prim::ListConstruct"):
        counts = listed.args["items"]
    if shortest and type(counts) is tuple and counts[0] == _UNLIMITED:  # from `enumerate`
        counts = counts[1:]
    lengths = [_made_by(count, "aten::len.t") for count in counts] if type(counts) is tuple else [None]
    lists = [next(iter(length.args.values())) for length in lengths if length]
    if len(lists) != len(lengths) or not all(isinstance(items, (Value, Attribute)) for items in lists):
        return
    if any(_may_change(items, length, loop, effects) for items, length in zip(lists, lengths, strict=True) if length):
        return
    reads = [
        [
            op
            for op in body.ops
            if op.kind.startswith("aten::__getitem__.") and tuple(op.args.values()) == (items, body.params[0])
        ]
        for items in lists
    ]
    if all(reads) and len(set(lists)) == len(lists):
        for ops in reads:
            item = body.add_param(ops[0].result.type)
            for op in ops:
                op.replace_with(item)
        loop.set("trips", None)
        loop.set("over", tuple(lists))


def _may_change(items: Value | Attribute, length: Op, loop: Op, effects: Effects) -> bool:
    """Whether the list itself, not a tensor in it, may change between its `len` and the end of the loop."""
    ops = list(loop.blocks[0].walk())
    between = length.next
    while between is not loop:
        if between is None:
            return True
        ops += [between, *(inner for block in between.blocks for inner in block.walk())]
        between = between.next
    return any(_writes_list(op, items) for op in ops if not op.blocks and effects.may_write(op, items))


def _writes_list(op: Op, items: Value | Attribute) -> bool:
    if op.kind in ("prim::Call", "prim::SetAttr", "prim::SetField"):
        return isinstance(items, Attribute) or any(
            items.type in (o.type, *o.type.items) or o.type.name == "class" for o in op.operands
        )
    written = [op.args[name] for name in written_arguments(op.kind)]
    is_own = isinstance(items, Attribute) or items.op is None or not items.op.blocks
    return any(
        getattr(other, "type", None) == items.type
        and (other is items or not (is_own and _made_by(other, "prim::ListConstruct")))
        for other in written
    )
