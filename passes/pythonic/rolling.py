"""Roll up the loops over a container of modules, which tracing and scripting both unroll.

    before:  y = self.layers[0](x, mask);  z = self.layers[1](y, mask)
    after:   for layer in self.layers:  x = layer(x, mask)

The iterations must be identical, except for the child that they use, its position and its name.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from unjit.passes.analysis.fingerprint import Fingerprint, is_numbered, modules_named_by, path_between
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Block, Method, Module, Op, Value, identity, map_leaves
from unjit.passes.ir.types import INT, STR
from unjit.passes.pythonic.chains import is_chain
from unjit.passes.pythonic.control import BREAK, CONTINUE

_LONGEST_LEAD = 8  # the most ops that an iteration may have before it first uses its module


def roll_loops(method: Method, context: Context) -> int:
    owner = method.owner
    return _roll_in(method.body, owner, context.effectful) if isinstance(owner, Module) and not is_chain(owner) else 0


def _roll_in(block: Block, owner: Module, effectful: set[Op]) -> int:
    count = sum(_roll_in(inner, owner, effectful) for op in block.ops for inner in op.blocks)
    tried: set[Module] = set()
    while any(_roll(turns, effectful) for turns in _candidates(block.ops, owner, tried)):
        count += 1
    return count


def _candidates(ops: list[Op], owner: Module, tried: set[Module]) -> Iterator[list[_Turn]]:
    """Yield ways to split the ops into one iteration per child of a container."""
    first_use: dict[Module, int] = {}
    for position, op in enumerate(ops):
        for module in (m for inner in _within(op) for m in modules_named_by(inner)):
            while module is not owner and module.parent and module not in first_use:
                first_use[module], module = position, module.parent
    for container in dict.fromkeys(module.parent for module in first_use):
        if container is None or container in tried or len(container.children) < 2 or not _is_container(container):
            continue
        tried.add(container)
        children = list(container.children.values())
        # The first block often does more than the others, such as making a position bias for all.
        for skipped in range(1 + (len(children) > 2 and is_numbered(container))):
            first, second = (first_use.get(child) for child in children[skipped : skipped + 2])
            if first is None or second is None or second <= first:
                continue
            period, count = second - first, len(children) - skipped
            for start in range(first, max(first - min(period, _LONGEST_LEAD), -1), -1):
                runs = [ops[start + index * period : start + (index + 1) * period] for index in range(count)]
                if len(runs[-1]) == period:
                    yield [_Turn(run, number, children[number], owner) for number, run in enumerate(runs, skipped)]


def _is_container(module: Module) -> bool:
    return is_numbered(module) or (
        module.class_name.startswith("torch.nn.modules.container.") and len(module.children) > 2
    )


def _within(op: Op) -> list[Op]:
    return [op, *(inner for block in op.blocks for inner in block.walk())]


class _Turn:
    """One iteration of the unrolled loop: its structure, and the values that may differ between iterations."""

    def __init__(self, ops: list[Op], number: int, child: Module, owner: Module) -> None:
        self.ops, self.number, self.child, self.owner = ops, number, child, owner
        self.containers: dict[Module, None] = {}
        self.inner = {inner for op in ops for inner in _within(op)}
        self.results = [result for op in ops for result in op.results]
        self.varying: list[Arg] = []  # values from outside, integers and strings
        self.structure = Fingerprint(self._place, self._other).of_ops(ops)

    def _place(self, module: Module) -> Hashable:
        """Describe a module relative to this iteration's child. Containers of equal length are iterated together."""
        assert self.child.parent
        step: Module = module
        while step is not self.owner and step.parent:
            is_in_step = step.name == self.child.name and len(step.parent.children) == len(self.child.parent.children)
            if step is self.child or (is_in_step and is_numbered(step.parent) and is_numbered(self.child.parent)):
                self.containers[step.parent] = None
                return step.parent, path_between(step, module)
            step = step.parent
        return module

    def _other(self, leaf: Arg) -> Hashable:
        if not _may_vary(leaf):
            return identity(leaf)
        self.varying.append(leaf)
        return ("any", type(leaf).__name__)

    def holds(self, user: Op | Block) -> bool:
        return (user if isinstance(user, Op) else user.owner) in self.inner


def _may_vary(leaf: Arg) -> bool:
    return type(leaf) in (Value, int, str)


def _roll(turns: list[_Turn], effectful: set[Op]) -> bool:
    first, last = turns[0], turns[-1]
    if any(turn.structure != first.structure for turn in turns) or any(
        op.kind in (BREAK, CONTINUE) for op in first.inner
    ):
        return False
    columns = list(zip(*(turn.varying for turn in turns), strict=True))
    carried = _find_carried(turns, [column for column in columns if isinstance(column[0], Value)])
    literals = [column for column in columns if not isinstance(column[0], Value)]
    numbers, names = tuple(turn.number for turn in turns), tuple(turn.child.name for turn in turns)
    changing = {column for column in literals if len(set(column)) > 1}
    if carried is None or not changing <= {numbers, names} or not _only_the_carried_escape(turns, carried):
        return False
    if changing and (first.number or len(first.containers) > 1 or any(op.kind == "prim::Loop" for op in first.inner)):
        return False
    args = {"trips": None, "condition": True, "carried": tuple(carried), "over": tuple(first.containers)}
    types = [first.results[position].type for position in carried.values()]
    loop = Op("prim::Loop", args | {"start": first.number}, types).insert_before(first.ops[0])
    body = loop.add_block()
    variables: dict[tuple[Arg, ...], Value] = {numbers: body.add_param(INT)}
    for (start, position), result in zip(carried.items(), loop.results, strict=True):
        start.replace_with(body.add_param(result.type), where=first.holds)
        last.results[position].replace_with(result, where=lambda user: not last.holds(user))
    if names in changing:
        variables[names] = body.add_param(STR, "name")
    _replace_literals(first.ops, iter(variables[column] if column in changing else column[0] for column in literals))
    for op in reversed([op for turn in turns[1:] for op in turn.ops]):
        op.erase()
    for op in first.ops:
        body.append(op.detach())
    onward = tuple(first.results[position] for position in carried.values())
    effectful.update([loop, body.append(Op(CONTINUE, {"condition": True, "values": onward}, ()))])
    return True


def _replace_literals(ops: list[Op], new: Iterator[Arg]) -> None:
    """Replace the ops' integers and strings by the items of `new`, in the order that `Fingerprint` visits them."""

    def replace(leaf: Arg) -> Arg:
        return next(new) if _may_vary(leaf) and not isinstance(leaf, Value) else leaf

    for op in ops:
        op.map_args(replace)
        for block in op.blocks:
            _replace_literals(block.ops, new)
            block.results = map_leaves(block.results, replace)


def _find_carried(turns: list[_Turn], columns: list[tuple[Value, ...]]) -> dict[Value, int] | None:
    """Map each loop-carried input of the first iteration to the position of the result that replaces it."""
    carried: dict[Value, int] = {}
    fixed: set[Value] = set()
    for column in columns:
        if len(set(column)) == 1:
            fixed.add(column[0])
            continue
        if column[1] not in turns[0].results:
            return None
        position = turns[0].results.index(column[1])
        if any(value is not before.results[position] for value, before in zip(column[1:], turns, strict=False)):
            return None
        if carried.setdefault(column[0], position) != position:
            return None
    return carried if fixed.isdisjoint(carried) and len(set(carried.values())) == len(carried) else None


def _only_the_carried_escape(turns: list[_Turn], carried: dict[Value, int]) -> bool:
    """Whether only carried results are read outside their iteration: by the next one, or after the loop."""
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        for position, result in enumerate(turn.results):
            later = [user for user in result.users if not turn.holds(user)]
            if later and (position not in carried.values() or (following and not all(map(following.holds, later)))):
                return False
    return True
