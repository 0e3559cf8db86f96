"""Roll up the loops over a container of modules, which tracing and scripting both unroll.

before:  y = self.layers[0](x, mask);  z = self.layers[1](y, mask)
after:   for layer in self.layers:  x = layer(x, mask)
"""

from __future__ import annotations

from collections.abc import Hashable

from converter.emitter.control import BREAK, CONTINUE
from converter.emitter.fingerprint import Fingerprint, is_numbered, modules_named_by, path_between
from passes.ir import Arg, Block, Module, Op, Value, identity
from passes.types import INT

_LONGEST_LEAD = 8  # ops of a round before it first names its module


def roll_loops(block: Block, owner: Module, effectful: set[Op]) -> None:
    for op in block.ops:
        for inner in op.blocks:
            roll_loops(inner, owner, effectful)
    tried: set[Module] = set()
    while _roll_one(block, owner, effectful, tried):
        pass


def _roll_one(block: Block, owner: Module, effectful: set[Op], tried: set[Module]) -> bool:
    ops = block.ops
    first_use: dict[Module, int] = {}
    for position, op in enumerate(ops):
        for module in (m for inner in _within(op) for m in modules_named_by(inner)):
            while module is not owner and module.parent and module not in first_use:
                first_use[module], module = position, module.parent
    for container in dict.fromkeys(module.parent for module in first_use):
        if container is None or container in tried or len(container.children) < 2 or not is_numbered(container):
            continue
        tried.add(container)
        # The first block often does more than the others, such as making a position bias for all.
        for skipped in range(1 + (len(container.children) > 2)):
            first, second = (first_use.get(container.children[str(skipped + turn)]) for turn in (0, 1))
            if first is None or second is None or second <= first:
                continue
            period, turns = second - first, range(skipped, len(container.children))
            for start in range(first, max(first - min(period, _LONGEST_LEAD), -1), -1):
                rounds = [ops[start + index * period : start + (index + 1) * period] for index in range(len(turns))]
                if len(rounds[-1]) == period and _roll(rounds, turns, owner, effectful):
                    return True
    return False


def _within(op: Op) -> list[Op]:
    return [op, *(inner for block in op.blocks for inner in block.walk())]


class _Round:
    """One turn of the unrolled loop: its structure, and the values that it takes from outside."""

    def __init__(self, ops: list[Op], turn: int, count: int, owner: Module) -> None:
        self.turn, self.count, self.owner = turn, count, owner
        self.outside: list[Value] = []
        self.containers: dict[Module, None] = {}
        self.ops = {inner for op in ops for inner in _within(op)}
        self.results = [result for op in ops for result in op.results]
        self.structure = Fingerprint(self._place, self._other).of_ops(ops)

    def _place(self, module: Module) -> Hashable:
        step: Module = module
        while step is not self.owner and step.parent:
            if step.name == str(self.turn) and len(step.parent.children) == self.count and is_numbered(step.parent):
                self.containers[step.parent] = None
                return step.parent, path_between(step, module)
            step = step.parent
        return module

    def _other(self, leaf: Arg) -> Hashable:
        if isinstance(leaf, Value):
            self.outside.append(leaf)
            return Value
        return identity(leaf)

    def holds(self, user: Op | Block) -> bool:
        return (user if isinstance(user, Op) else user.owner) in self.ops


def _roll(ops: list[list[Op]], turns: range, owner: Module, effectful: set[Op]) -> bool:
    rounds = [_Round(each, turn, turns.stop, owner) for turn, each in zip(turns, ops, strict=True)]
    first, last = rounds[0], rounds[-1]
    if any(each.structure != first.structure for each in rounds) or any(
        op.kind in (BREAK, CONTINUE) for op in first.ops
    ):
        return False
    carried = _find_carried(rounds)
    if carried is None:
        return False
    for each, following in zip(rounds, [*rounds[1:], None], strict=True):
        for position, result in enumerate(each.results):
            later = [user for user in result.users if not each.holds(user)]
            if later and (position not in carried.values() or (following and not all(map(following.holds, later)))):
                return False
    types = [first.results[position].type for position in carried.values()]
    args = {"trips": None, "condition": True, "carried": tuple(carried), "over": tuple(first.containers)}
    loop = Op("prim::Loop", args | {"start": turns.start}, types).insert_before(ops[0][0])
    body = loop.add_block()
    body.add_param(INT)
    for (start, position), result in zip(carried.items(), loop.results, strict=True):
        start.replace_with(body.add_param(result.type), where=first.holds)
        last.results[position].replace_with(result, where=lambda user: not last.holds(user))
    for op in reversed([op for each in ops[1:] for op in each]):
        op.erase()
    for op in ops[0]:
        body.append(op.detach())
    onward = tuple(first.results[position] for position in carried.values())
    effectful.add(body.append(Op(CONTINUE, {"condition": True, "values": onward}, ())))
    effectful.add(loop)
    return True


def _find_carried(rounds: list[_Round]) -> dict[Value, int] | None:
    """For each value that the first round takes and later rounds take from the one before: which result that is."""
    carried: dict[Value, int] = {}
    fixed: set[Value] = set()
    for column in zip(*(each.outside for each in rounds), strict=True):
        if len(set(column)) == 1:
            fixed.add(column[0])
            continue
        if column[1] not in rounds[0].results:
            return None
        position = rounds[0].results.index(column[1])
        if any(value is not before.results[position] for value, before in zip(column[1:], rounds, strict=False)):
            return None
        if carried.setdefault(column[0], position) != position:
            return None
    return carried if fixed.isdisjoint(carried) and len(set(carried.values())) == len(carried) else None
