"""Lowers branches and loops that depend on tensor values to `if` and `loop` nodes.

Both sides of a branch, or one iteration of a loop, are run on the example, and their writes are then undone. The graph
stays flat: the nodes that a block computes are inputs of its `if` or `loop` node, and their origin names the block.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from unjit.passes.ir import Op, Value
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Symbolic, Term, apply, example, kind_of
from unjit.passes.lower.memory import Owner, Write
from unjit.passes.lower.tape import Tape
from unjit.passes.ops import shared_arguments
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Obstacle, Refusal, stamp

Body = Callable[[Sequence[Any]], Sequence[Any]]  # runs a block on its parameters
_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}
_MOST_TURNS = 100_000  # on the example
_MOST_ATTEMPTS = 6  # runs of a loop's body, to find all that it changes


class _Item(NamedTuple):
    """One leaf of a block's results: a tensor, a number or any other object."""

    given: Any
    node: Node | None
    kept: Any  # its value on the example, before the block's writes were undone


class _Outcome(NamedTuple):
    items: list[list[_Item]]  # of each result
    specs: list[Any]
    writes: dict[Owner, Write]
    scope: tuple[int, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return [item.given for items in self.items for item in items if isinstance(item.given, Tensor)]


class Control:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._memory = tape, tape.memory
        self._numbers = itertools.count()
        self._own: list[dict[int, Any]] = []  # the lists and dicts that each open block has made

    def note(self, container: Any) -> None:
        for own in self._own:
            own[id(container)] = container

    def require_own(self, container: Any) -> None:
        if self._own and id(container) not in self._own[-1]:
            raise Limit("a change to a list, a dict or an attribute, in code that runs only for some values")

    @contextmanager
    def _block(self, assumed: Any = True) -> Iterator[dict[Owner, Write]]:
        tape, origin = self._tape, self._tape.origin
        tape.enter((*origin.scope, next(self._numbers)))
        self._own.append({})
        try:
            with tape.guards.within(assumed), self._memory.undone() as writes:
                yield writes
        except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
            case = f"code that the example skips, and that fails on it: {str(error).partition(chr(10))[0][:100]}"
            raise Refusal(Obstacle(origin, case)) from None
        finally:
            self._own.pop()
            tape.origin = tape.guards.origin = origin

    def _outcome(self, results: Sequence[Any], writes: dict[Owner, Write]) -> _Outcome:
        flat = [pytree.tree_flatten(each) for each in results]
        items = [[self._item(leaf) for leaf in leaves] for leaves, _ in flat]
        return _Outcome(items, [spec for _, spec in flat], writes, self._tape.origin.scope)

    def _item(self, x: Any) -> _Item:
        if isinstance(x, Tensor):
            return _Item(x, self._memory.read(x), x.clone())
        dtype = _DTYPES.get(kind_of(x))
        return _Item(x, stamp(make.cast(x, dtype), self._tape.origin) if dtype else None, example(x))

    def _holding(self, node: Node, like: Any, is_free: Sequence[bool], *, is_length: bool = False) -> Any:
        """Bind the node to a tensor or a number, whichever `like` is, and return that for the model to use."""
        stamp(node, self._tape.origin)
        if not isinstance(like, Tensor):
            return self._tape.value(node, [like] * self._tape.guards.examples, is_length=is_length)
        for axis in itertools.compress(itertools.count(), is_free):
            self._tape.free(node, axis, [like.size(axis)] * self._tape.guards.examples, from_data=True)
        self._memory.bind(like, node)
        return like

    def branch(self, op: Op, condition: Term, sides: Sequence[Body]) -> list[Any]:
        outcomes, taken = [], int(not condition.values[0])
        for body, assumed in zip(sides, (condition, apply("not", condition)), strict=True):
            with self._block(assumed) as writes:
                outcomes.append(self._outcome(body([]), writes))
        control = Node("if", (), (), torch.bool, {"scopes": tuple(each.scope for each in outcomes)}, self._tape.origin)
        pairs: list[Sequence[Node]] = []
        shared = {id(x) for each in outcomes for x in each.tensors if self._memory.is_shared(x, each.tensors)}

        def result(*nodes: Node) -> Node:
            _require_alike(*nodes)
            pairs.append(nodes)
            return Node("result", (control,), nodes[0].shape, nodes[0].dtype, {"at": len(pairs) - 1}, control.origin)

        def merged(*items: _Item) -> Any:
            first, second = (each.given for each in items)
            if first is second or (not isinstance(first, Tensor) and type(first) is type(second) and first == second):
                return first
            if items[0].node is None or items[1].node is None or kind_of(items[0].kept) is not kind_of(items[1].kept):
                raise Limit("sides that give different kinds of result")
            node = result(items[0].node, items[1].node)
            held = self._holding(node, items[taken].kept, _differing(*pairs[-1]))
            if own := [x for x in (first, second) if id(x) in shared]:
                self._memory.entangle(held, *own)
            return held

        results = []
        for at, value in enumerate(op.results):
            items, specs = [each.items[at] for each in outcomes], [each.specs[at] for each in outcomes]
            for side in (0, 1):
                if _is_unset(value, items[side]):
                    items[side], specs[side] = list(map(_blank, items[1 - side])), specs[1 - side]
            if specs[0] != specs[1]:
                raise Limit("sides that give different kinds of result")
            results.append(pytree.tree_unflatten(list(map(merged, *items)), specs[0]))
        for owner, write in (outcomes[1 - taken].writes | outcomes[taken].writes).items():
            node = result(*(each.writes[owner].new if owner in each.writes else write.old for each in outcomes))
            self._memory.redo(owner, write, node, with_contents=owner in outcomes[taken].writes)
        truth = stamp(make.cast(condition, torch.bool), control.origin)
        control.inputs = (truth, *(pair[side] for side in (0, 1) for pair in pairs))
        return results

    def loop(
        self, op: Op, trips: Any, condition: Any, start: int, carried: Sequence[Any], bodies: Sequence[Body]
    ) -> Any:
        """Lower the rest of a loop, from iteration `start` on. `bodies` has a recording and a non-recording body."""
        first = self._outcome(carried, {})
        initial = [item for items in first.items for item in items]
        changing: dict[int, list[bool]] = {}  # for each item that changes, whether each of its sizes does
        written: dict[Owner, Write] = {}
        for _ in range(_MOST_ATTEMPTS):
            mark = self._tape.mark()
            parameters, outcome = self._turn(first, changing, written, start, bodies[0])
            if outcome.specs[1:] != first.specs:
                raise Limit("a list whose length depends on the number of iterations")
            (goes_on,), *rest = outcome.items
            last = [item for items in rest for item in items]
            found = _changes(initial, last, changing, dict(zip(changing, parameters[1:], strict=False)))
            if found == changing and outcome.writes.keys() <= written.keys():
                break
            changing, written = found, outcome.writes | written
            self._tape.rewind(mark)
        else:
            raise Limit("a loop whose tensors cannot be tracked from one iteration to the next")
        limits = make.cast(2**62 if trips is None else trips - start, torch.int64), make.cast(condition, torch.bool)
        starts = [*(initial[at].node for at in changing), *(write.old for write in written.values())]
        ends = [*(last[at].node for at in changing), *(outcome.writes[owner].new for owner in written)]
        inputs: Any = (*limits, *starts, *parameters, goes_on.node, *ends)
        control = stamp(Node("loop", inputs, (), torch.bool, {"scopes": (outcome.scope,)}), self._tape.origin)
        nodes = [
            Node("result", (control,), x.shape, x.dtype, {"at": at}) for at, x in enumerate(inputs[2 : 2 + len(starts)])
        ]
        for (owner, write), node in zip(written.items(), nodes[len(changing) :], strict=True):
            self._memory.redo(owner, write, stamp(node, control.origin), with_contents=False)
        finals = _finished(example(trips), example(condition), start, example(list(carried)), bodies[1])
        leaves = [item.given for item in initial]
        for (at, is_free), node in zip(changing.items(), nodes, strict=False):
            final = self._item(pytree.tree_leaves(finals)[at]).kept
            leaves[at] = self._holding(node, final, is_free)
            if isinstance(final, Tensor) and not _is_fresh(op, at):
                self._memory.entangle(final, initial[at].given)
            if isinstance(final, Tensor) and self._memory.is_shared(last[at].given, outcome.tensors):
                self._memory.entangle(final, last[at].given, *first.tensors)  # an iteration may pass one of these on
        return _unflattened(leaves, first)

    def _turn(
        self, first: _Outcome, changing: dict[int, list[bool]], written: dict[Owner, Write], start: int, body: Body
    ) -> tuple[list[Node], _Outcome]:
        """Record one iteration, with new parameter nodes for the counter and for everything known to change."""
        with self._block() as writes:
            initial, parameters = [x for items in first.items for x in items], [Node("parameter", (), (), torch.int64)]
            leaves, turn = [x.given for x in initial], self._holding(parameters[0], 0, [], is_length=True)
            for at, is_free in changing.items():
                node = initial[at].node
                assert node
                parameters.append(Node("parameter", (), node.shape, node.dtype))
                leaves[at] = self._holding(parameters[-1], self._item(initial[at].kept).kept, is_free)
                self._memory.entangle(*[leaves[at]] * isinstance(leaves[at], Tensor))
            for owner, write in written.items():
                parameters.append(Node("parameter", (), write.old.shape, write.old.dtype, {}, self._tape.origin))
                self._memory.redo(owner, write, parameters[-1], with_contents=False)
            return parameters, self._outcome(body([turn + start, *_unflattened(leaves, first)]), writes)


def _unflattened(leaves: Sequence[Any], like: _Outcome) -> list[Any]:
    rest = iter(leaves)
    return [
        pytree.tree_unflatten([next(rest) for _ in own], spec) for own, spec in zip(like.items, like.specs, strict=True)
    ]


def _changes(
    initial: Sequence[_Item], last: Sequence[_Item], known: dict[int, list[bool]], parameters: dict[int, Node]
) -> dict[int, list[bool]]:
    found = {}
    for at, (before, after) in enumerate(zip(initial, last, strict=True)):
        if at in known or after.given is not before.given:
            if before.node is None or after.node is None:
                raise Limit("a variable that is neither a tensor nor a number, and changes between iterations")
            _require_alike(before.node, after.node)
            differing = _differing(parameters.get(at, before.node), after.node)
            found[at] = list(map(max, differing, known.get(at, differing)))
    return found


def _finished(trips: int | None, goes_on: bool, start: int, carried: Sequence[Any], body: Body) -> list[Any]:
    for turn in itertools.count(start) if trips is None else range(start, trips):
        if not goes_on:
            break
        if turn > start + _MOST_TURNS:
            raise Limit(f"more than {_MOST_TURNS:,} iterations on the example")
        goes_on, *carried = body([turn, *carried])
    return list(carried)


def _is_fresh(op: Op, at: int) -> bool:
    """Whether only the loop uses this initial tensor, which is also its result after zero iterations."""
    given = op.args["carried"]
    value = given[at] if all(isinstance(each, Value) and each.type.name == "Tensor" for each in given) else None
    return bool(
        value
        and value.use_count == 1
        and value.op
        and "aten::" in value.op.kind
        and not shared_arguments(value.op.kind)
    )


def _require_alike(first: Node, second: Node) -> None:
    if (first.rank, first.dtype) != (second.rank, second.dtype):
        raise Limit("a tensor whose dtype or number of axes depends on values")


def _differing(first: Node, second: Node) -> list[bool]:
    return [own != other for own, other in zip(first.shape, second.shape, strict=True)]


def _is_unset(value: Value, items: Sequence[_Item]) -> bool:
    """TorchScript leaves a variable unset on the side that does not use it, as after an early return."""
    return len(items) == 1 and items[0].given is None and value.type.name not in ("Optional", "None")


def _blank(like: _Item) -> _Item:
    if like.node is None or not isinstance(like.given, Tensor | Symbolic):
        return like
    node = make.full([size if isinstance(size, int) else 1 for size in like.node.shape], 0, like.node.dtype)
    return _Item(
        object(),
        node,
        torch.zeros(make.fixed(node.shape), dtype=node.dtype) if isinstance(like.given, Tensor) else like.kept,
    )
