"""Restore early `return`, `break` and `continue` statements.

TorchScript has no early `return`, `break` or `continue`: a branch sets a flag, and what follows
tests it. Here every branch whose flags lead straight to a jump takes that jump itself, after which
the flags are constant and go. From then on a block either gives results or ends in a jump:

    jump::return    values
    jump::break     values: the loop's results
    jump::continue  condition, values: what the loop carries
"""

from __future__ import annotations

from typing import NamedTuple

from unjit.passes.context import Context
from unjit.passes.ir import Arg, Block, Method, Op, Value, identity, rename
from unjit.passes.ir.types import BOOL
from unjit.passes.pythonic.tidy import drop_unused, keep_results

RETURN, BREAK, CONTINUE = "jump::return", "jump::break", "jump::continue"


def restore_jumps(method: Method, context: Context) -> int:
    """Rewrite the method with jumps, and add those and the ops that contain them to `context.effectful`."""
    effectful = context.effectful
    for loop in method.walk("prim::Loop"):
        condition, *carried = loop.blocks[0].results
        _jump(loop.blocks[0], CONTINUE, {"condition": condition, "values": tuple(carried)})
    _jump(method.body, RETURN, {"values": method.body.results})
    while True:
        while _simplify(method.body) or _thread(method.body):
            pass
        # Dropping the code that only computed a flag may let another branch reach its jump.
        size = sum(1 for _ in method.walk())
        _drop_dead_state(method, effectful)
        if size == sum(1 for _ in method.walk()):
            break
    _replace_flags_by_tests(method)
    _drop_dead_state(method, effectful)
    return sum(1 for _ in method.walk(RETURN, BREAK, CONTINUE))


def _mark_jumps(method: Method, effectful: set[Op]) -> None:
    for op in method.walk(RETURN, BREAK, CONTINUE):
        effectful.add(op)
        while op.block and isinstance(op.block.owner, Op):
            effectful.add(op := op.block.owner)


def _jump(block: Block, kind: str, args: dict[str, Arg]) -> None:
    block.append(Op(kind, args, ()))
    block.results = ()


def ends(block: Block) -> bool:
    """Whether control never runs past the block's last op."""
    return block.last is not None and _leaves(block.last)


def _leaves(op: Op) -> bool:
    if op.kind in ("prim::If", "prim::With"):
        return all(map(ends, op.blocks))
    return op.kind in (RETURN, BREAK, CONTINUE, "prim::RaiseException")


def jumps_of(loop: Op) -> list[Op]:
    """The loop's own `break`s and `continue`s."""
    return [op for op in loop.blocks[0].walk(BREAK, CONTINUE) if _loop_around(op) is loop]


def _loop_around(op: Op) -> Op:
    while True:
        assert op.block and isinstance(op.block.owner, Op)
        op = op.block.owner
        if op.kind == "prim::Loop":
            return op


def _simplify(block: Block) -> bool:
    changed = False
    for op in block.ops:
        for inner in op.blocks:
            changed |= _simplify(inner)
        if op.kind == "aten::__not__" and isinstance(op.args["self"], bool):
            op.replace_with(not op.args["self"])
            changed = True
            continue
        if op.kind == CONTINUE and op.args["condition"] is False:
            op.become(BREAK, {"values": op.args["values"]})
            changed = True
        if _leaves(op):
            changed |= _cut_after(op)
            break
        if op.kind == "prim::If":
            changed |= _simplify_branch(op)
        elif op.kind == "prim::Loop":
            changed |= _simplify_loop(op)
    return changed


def _cut_after(op: Op) -> bool:
    block = op.block
    assert block
    changed = bool(op.next or block.results or op.results)
    block.results = ()
    while block.last and block.last is not op:
        block.last.erase()
    op.results = []
    return changed


def _simplify_branch(op: Op) -> bool:
    condition = op.args["condition"]
    if isinstance(condition, bool):
        _hoist(op, op.blocks[not condition])
        op.erase()
        return True
    onward = [block for block in op.blocks if not ends(block)]
    if _spread_condition(op, onward):
        return True
    if len(onward) == 1:
        if not onward[0].first and not op.results:
            return False
        _hoist(op, onward[0])
        return True
    for result, *given in zip(op.results, *(block.results for block in onward), strict=True):
        defined = [arg for arg in given if not _is_undefined(arg)] or given[:1]
        if result.users and len(set(map(identity, defined))) == 1 and not _is_made_in(defined[0], op):
            result.replace_with(defined[0])
            return True
    return False


def _spread_condition(op: Op, onward: list[Block]) -> bool:
    """Replace other uses of the condition by True or False: inside each side, and after a side that jumps away."""
    test, uses = op.args["condition"], getattr(op.args["condition"], "use_count", 0)
    if uses < 2:
        return False
    for truth, block in zip((True, False), op.blocks, strict=True):
        ops = list(block.walk())
        holders: set[Op | Block | None] = {block}
        following = op.next if onward == [block] else None
        holders |= {op.block} if onward == [block] else set()
        while following:
            ops += [following, *(inner for nested in following.blocks for inner in nested.walk())]
            following = following.next
        holders |= {*ops, *(nested for inner in ops for nested in inner.blocks)}
        test.replace_with(truth, where=holders.__contains__)
    return bool(test.use_count < uses)


def _replace_flags_by_tests(method: Method) -> None:
    for op in method.walk("prim::If"):
        for result, *given in zip(op.results, *(block.results for block in op.blocks), strict=False):
            if identity(tuple(given)) == identity((True, False)):
                result.replace_with(op.args["condition"])


def _hoist(op: Op, block: Block) -> None:
    """Move the block's ops to just after the branch, and use the block's results in place of the branch's."""
    if not ends(block):
        for result, given in zip(op.results, block.results, strict=True):
            result.replace_with(given)
    block.results = ()
    op.results = []
    for inner in reversed(block.ops):
        inner.detach().insert_after(op)


def _is_undefined(arg: Arg) -> bool:
    return isinstance(arg, Value) and arg.comes_from("prim::Uninitialized")


def _is_made_in(arg: Arg, op: Op) -> bool:
    place = arg.origin if isinstance(arg, Value) else None
    while place is not None and place is not op:
        place = place.block if isinstance(place, Op) else place.owner if isinstance(place.owner, Op) else None
    return place is op


def _simplify_loop(loop: Op) -> bool:
    """Replace a loop-carried value that never changes by its initial value."""
    jumps = jumps_of(loop)
    for index, (first, param, result) in enumerate(
        zip(loop.args["carried"], loop.blocks[0].params[1:], loop.results, strict=True)
    ):
        same = {identity(first), param}
        changing = {jump.kind for jump in jumps if not _is_one_of(jump.args["values"][index], same)}
        if CONTINUE not in changing and param.users:
            param.replace_with(first)
            return True
        if not changing and result.users:
            result.replace_with(first)
            return True
    return False


def _is_one_of(arg: Arg, keys: set[object]) -> bool:
    return identity(arg) in keys or _is_undefined(arg)


def _thread(body: Block) -> bool:
    """Find one branch whose results lead straight to a jump, and move the jump into it. Inner branches go first."""
    for op in body.ops:
        if any(map(_thread, op.blocks)):
            return True
        if op.kind == BREAK and (jump := _leave_loop(op, op.args["values"], _tests_around(body))):
            op.become(jump.kind, jump.args)
            return True
        if op.kind not in ("prim::If", "prim::With") or _is_short_circuit(op):
            continue
        for block in op.blocks:
            jump = None if ends(block) else _follow(op, block.results, _tests_around(block))
            if jump and (jump.is_decided or (jump.kind == RETURN and _feeds_return(op))):
                _jump(block, jump.kind, jump.args)
                return True
    return False


def _is_short_circuit(op: Op) -> bool:
    """Whether the branch is `a and b` or `a or b`."""
    if op.kind != "prim::If" or [result.type for result in op.results] != [BOOL] or any(map(ends, op.blocks)):
        return False
    constant = [isinstance(block.results[0], bool) and not block.first for block in op.blocks]
    return constant[0] != constant[1] and not any(isinstance(b.results[0], bool) for b in op.blocks if b.first)


def _feeds_return(op: Op) -> bool:
    return bool(op.next and op.next.kind == RETURN and any(op.next in result.users for result in op.results))


class _Jump(NamedTuple):
    kind: str
    args: dict[str, Arg]
    is_decided: bool  # a known flag decided a branch on the way to this jump


def _tests_around(block: Block | None) -> dict[Value, Arg]:
    known: dict[Value, Arg] = {}
    while block and isinstance(owner := block.owner, Op):
        if owner.kind == "prim::If" and isinstance(owner.args["condition"], Value):
            known[owner.args["condition"]] = block is owner.blocks[0]
        block = owner.block
    return known


def _leave_loop(jump: Op, values: tuple[Arg, ...], known: dict[Value, Arg]) -> _Jump | None:
    """The `return` that flags lead to from a `break` with these values, through outer loops too."""
    found = _follow(_loop_around(jump), values, known)
    return found if found and found.kind == RETURN and found.is_decided else None


def _follow(op: Op, results: tuple[Arg, ...], known: dict[Value, Arg]) -> _Jump | None:
    """The jump that is reached right after the op, with nothing but tests of known flags in between."""
    known = known | dict(zip(op.results, rename(results, known), strict=True))
    block, following, decided = op.block, op.next, False
    while block:
        if following is None:
            if not isinstance(owner := block.owner, Op):
                return None
            known.update(zip(owner.results, rename(block.results, known), strict=True))
            block, following = owner.block, owner.next
        elif following.kind in (RETURN, BREAK, CONTINUE):
            args = {name: rename(arg, known) for name, arg in following.args.items()}
            stops = following.kind == CONTINUE and args["condition"] is False
            further = _leave_loop(following, args["values"], known) if stops or following.kind == BREAK else None
            return further or _Jump(following.kind, args, decided or stops)
        elif following.kind == "prim::If" and isinstance(test := rename(following.args["condition"], known), bool):
            block, decided = following.blocks[not test], True
            following = block.first
        elif following.kind == "aten::__not__" and isinstance(flag := rename(following.args["self"], known), bool):
            known[following.result], following = not flag, following.next
        else:
            return None
    return None


def _drop_dead_state(method: Method, effectful: set[Op]) -> None:
    """Drop unused results of branches and loops, including loop-carried values that only feed themselves."""
    _mark_jumps(method, effectful)
    live: set[Value] = set()
    pending: list[Arg] = []
    for op in method.walk():
        if op.kind in ("prim::Loop", CONTINUE):
            pending += [op.args["condition"], op.args.get("trips")]
        elif op.kind != BREAK and (op in effectful or op.kind == RETURN or op.blocks):
            pending += op.operands
    while pending:
        value = pending.pop()
        if isinstance(value, Value) and value not in live:
            live.add(value)
            pending += _sources(value)
    for op in reversed(list(method.walk())):
        if op.kind == "prim::Loop":
            params = op.blocks[0].params
            wanted = [param in live or result in live for param, result in zip(params[1:], op.results, strict=True)]
            for holder, name in [(op, "carried"), *((jump, "values") for jump in jumps_of(op))]:
                holder.set(name, tuple(arg for arg, keep in zip(holder.args[name], wanted, strict=True) if keep))
            params[1:] = [param for param, keep in zip(params[1:], wanted, strict=True) if keep]
            keep_results(op, wanted)
        elif op.blocks:
            keep_results(op, [result in live for result in op.results])
    drop_unused(method.body, effectful)


def _sources(value: Value) -> list[Arg]:
    origin = value.origin
    op = origin if isinstance(origin, Op) else origin.owner
    if not isinstance(op, Op):
        return []
    if op.kind == "prim::Loop":
        index = (op.results if origin is op else [*op.blocks[0].params[1:], value]).index(value)
        if index == len(op.results):
            return []
        twins = [op.results[index], op.blocks[0].params[index + 1]]
        return [*twins, op.args["carried"][index], *(jump.args["values"][index] for jump in jumps_of(op))]
    if op.blocks and origin is op:
        return [block.results[op.results.index(value)] for block in op.blocks if not ends(block)]
    return list(op.operands)
