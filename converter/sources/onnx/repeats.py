"""Find the blocks that a graph without module names repeats, and make each a module.

A block is a run of ops that reads one or two activations, and gives one. Runs are alike if they have the same kinds
of op, wired in the same way. The likeness that saves the most lines is taken first, and later ones may contain it.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from unjit.converter.sources.flat.outline import values_read
from unjit.converter.sources.flat.paths import Path, common_prefix
from unjit.converter.sources.onnx.builder import Builder
from unjit.converter.sources.onnx.locality import weightless_ops
from unjit.converter.sources.onnx.ordering import sorted_by_calls
from unjit.converter.sources.onnx.scopes import Scopes, to_path
from unjit.passes.ir import Attribute, Block, Op, Value, leaves
from unjit.passes.ir.types import TENSOR

_LONGEST, _SHORTEST = 200, 3  # the most ops in a block, and the fewest ops or inner blocks
_CLASS_LINES = 6
_MOST_ROUNDS = 12
_LEARNT = {"aten::mul.Scalar": "scale", "aten::add.Scalar": "offset"}


@dataclass
class _Kind:
    """Runs that are alike."""

    length: int
    inputs: int
    starts: list[int]


def split_into_blocks(b: Builder, scopes: Scopes) -> None:
    """Give the ops of each repeated block a path, and bring them together."""
    body = b.block
    ops = body.ops if any(op.blocks or "rand" in op.kind for op in body.ops) else _depth_first(body)
    weightless = weightless_ops(body)
    own = [op for op in ops if op not in weightless and op.kind != "prim::TupleConstruct"]
    runs = sorted(_chosen(own, _kinds(own), weightless), key=lambda run: (run[0], -run[1].length))
    found: dict[Op, Path] = dict.fromkeys(ops, ())
    _name(own, runs, (), found, scopes)
    if not any(found.values()):
        return
    for op in reversed(ops):
        if op in weightless:
            users = [found.get(user, ()) for result in op.results for user in result.users]  # type: ignore[arg-type]
            found[op] = _shared(users, scopes)
            maker = op.args["self"].op if op.kind == "aten::size.int" and isinstance(op.args["self"], Value) else None
            if maker and maker not in weightless and any(path[: len(found[maker])] == found[maker] for path in users):
                found[op] = max(found[op], found[maker], key=len)  # or its module would have to be entered twice
    places = {op: at for at, op in enumerate(ops)}
    calls = [
        [path[:end] for end in range(1, len(path) + 1) if path[:end] in scopes.called]
        for path in map(found.__getitem__, ops)
    ]
    needs = [{places[x.op] for x in values_read([op]) if x.op in places} for op in ops]
    for at in sorted_by_calls(calls, needs):
        body.append(ops[at].detach())
    b.scopes.update(found)
    _store_learnt_numbers(b, own, runs)


def _store_learnt_numbers(b: Builder, ops: Sequence[Op], runs: Sequence[tuple[int, _Kind]]) -> None:
    """A factor or an offset of many digits that differs from block to block is a weight, and no setting."""
    twins: defaultdict[tuple[int, int], list[Op]] = defaultdict(list)
    for start, kind in runs:
        for at, op in enumerate(ops[start : start + kind.length]):
            twins[id(kind), at] += [op] * (op.kind in _LEARNT and op.result in b.float32)
    for same in twins.values():
        numbers = {op.args["other"] for op in same if op.kind in _LEARNT}
        if len(numbers) == len(same) > 1 and all(isinstance(x, float) and round(x, 4) != x for x in numbers):
            for op in same:
                weight = Attribute(b.root, _LEARNT[op.kind], torch.tensor(op.args["other"]), "parameter")
                op.become(op.kind.replace("Scalar", "Tensor"), {**op.args, "other": weight})


def _shared(paths: Sequence[Path], scopes: Scopes) -> Path:
    path = paths[0] if paths else ()
    for other in paths:
        path = common_prefix(path, other)
    while path and path not in scopes.called:
        path = path[:-1]
    return path


def _depth_first(body: Block) -> list[Op]:
    """An order that follows from the wiring alone, and so is the same in blocks that are alike."""
    done: dict[Op, None] = {}
    pending = [(x.op, False) for x in reversed(leaves(body.results)) if isinstance(x, Value) and x.op]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            pending += [(op, True), *((x.op, False) for x in reversed(values_read([op])) if x.op)]
    return list(done)


def _kinds(ops: Sequence[Op]) -> list[_Kind]:
    places: dict[Op | None, int] = {op: at for at, op in enumerate(ops)}
    # The first layers' inputs count as activations too, unlike masks. They get negative positions.
    firsts = (read[0] for op in ops if (read := values_read([op])) and not any(x.op in places for x in read))
    before = {x: -number for number, x in enumerate(firsts, 1)}
    reads = [[before.get(x) or places[x.op] for x in values_read([op]) if x.op in places or x in before] for op in ops]
    last_read = {source: at for at, sources in enumerate(reads) for source in sources}
    tokens = list(map(_token, ops))
    prefixes: dict[Hashable, int] = {}
    kinds: dict[int, _Kind] = {}
    for start in range(len(ops)):
        inputs: dict[int, int] = {}
        prefix, open_ends, has_weights = -1, set[int](), False
        for at in range(start, min(start + _LONGEST, len(ops))):
            wiring = tuple(x - start if x >= start else -1 - inputs.setdefault(x, len(inputs)) for x in reads[at])
            if len(inputs) > 2 or ops[at].blocks:
                break
            prefix = prefixes.setdefault((prefix, tokens[at], wiring), len(prefixes))
            open_ends -= {x for x in reads[at] if last_read[x] == at}
            has_weights |= any(tokens[at][1])
            if has_weights and not open_ends and ops[at].results and at + 1 - start >= _SHORTEST:
                kinds.setdefault(prefix, _Kind(at + 1 - start, len(inputs), [])).starts.append(start)
            open_ends |= {at} & last_read.keys()
    return [kind for kind in kinds.values() if len(kind.starts) > 1]


def _token(op: Op) -> tuple[Hashable, tuple[int, ...]]:
    """Sizes may differ, since they become arguments of the class."""
    ranks = tuple(x.value.dim() for x in op.operands if isinstance(x, Attribute))
    return (op.kind, op.callee, op.args.get("groups", 1) != 1), ranks


def _own_weightless(run: Sequence[Op], weightless: set[Op]) -> tuple[str, ...]:
    """The kinds of the ops that only this run needs. They go into its class, so runs must be alike in those too."""
    inside, pending = set(run), list(run)
    while pending:
        for maker in (x.op for x in values_read([pending.pop()]) if x.op in weightless and x.op not in inside):
            if maker and all(user in inside for result in maker.results for user in result.users):
                inside.add(maker)
                pending.append(maker)
    return tuple(sorted(op.kind for op in inside - set(run) if op.results[0].type == TENSOR))


def _chosen(ops: Sequence[Op], kinds: list[_Kind], weightless: set[Op]) -> Iterator[tuple[int, _Kind]]:
    lines, is_inside = [1] * len(ops), [False] * (len(ops) + 1)  # `is_inside` is for the gap before each op

    def usable(kind: _Kind) -> list[int]:
        starts: list[int] = []
        for start in kind.starts:
            if not (
                is_inside[start] or is_inside[start + kind.length] or (starts and start < starts[-1] + kind.length)
            ):
                starts.append(start)
        return starts

    def saving(kind: _Kind) -> float:
        """Of two ways to cut one stack of layers, the better starts at a branching or at a layer."""
        starts = usable(kind)
        size = before[starts[0] + kind.length] - before[starts[0]] if starts else 0
        if size < _SHORTEST:
            return 0
        first = ops[starts[0]]
        is_natural = max(_token(first)[1], default=0) > 1, any(x.use_count > 1 for x in values_read([first]))
        saved = (len(starts) - 1) * size - len(starts) - _CLASS_LINES
        return saved * (0.7 if kind.inputs > 1 else 1) * (1 + 0.1 * sum(is_natural))

    def best_kind() -> _Kind | None:
        while saving(best := max(kinds, key=saving)) > 0:
            alike: defaultdict[Hashable, list[int]] = defaultdict(list)
            for start in best.starts:
                alike[_own_weightless(ops[start : start + best.length], weightless)].append(start)
            if len(alike) == 1:
                return best
            kinds.remove(best)
            kinds.extend(_Kind(best.length, best.inputs, starts) for starts in alike.values())
        return None

    for _ in range(_MOST_ROUNDS if kinds else 0):
        before = [0, *itertools.accumulate(lines)]
        if not (best := best_kind()):
            return
        for start in usable(best):
            lines[start : start + best.length] = [1, *[0] * (best.length - 1)]
            is_inside[start + 1 : start + best.length] = [True] * (best.length - 1)
            yield start, best


def _name(
    ops: Sequence[Op], runs: list[tuple[int, _Kind]], parent: Path, found: dict[Op, Path], scopes: Scopes
) -> None:
    """Give each run a module path.

    `runs` lie within `parent`, outer runs first. Neighbouring runs of one kind form a list.
    """
    outer: list[tuple[int, _Kind]] = []
    for start, kind in runs:
        if not outer or start >= outer[-1][0] + outer[-1][1].length:
            outer.append((start, kind))
    rows: defaultdict[tuple[int, int], list[tuple[int, _Kind]]] = defaultdict(list)
    for number, (start, kind) in enumerate(outer):
        rows[id(kind), start - number * kind.length].append((start, kind))
    counts: Counter[str] = Counter()
    for row in rows.values():
        name, stem = _words(ops[row[0][0] :][: row[0][1].length])
        counts[stem := stem + "s" * (len(row) > 1)] += 1
        stem += str(counts[stem]) if counts[stem] > 1 or len(row) == 1 else ""
        for number, (start, kind) in enumerate(row):
            members = ops[start : start + kind.length]
            path = _authors_path(ops, members, parent, (*parent, stem, *[str(number)] * (len(row) > 1)))
            if path:
                found |= dict.fromkeys(members, path)
                scopes.called.add(path)
                scopes.classes[path] = name
            inner = [run for run in runs if start <= run[0] < start + kind.length and run[1].length < kind.length]
            _name(ops, inner, path or parent, found, scopes)


def _authors_path(ops: Sequence[Op], members: Sequence[Op], parent: Path, made_up: Path) -> Path | None:
    """Weights that are named like `encoder.0.mlp.weight` keep that path. None if no module could hold just those."""

    def places(some: Sequence[Op]) -> list[Path]:
        named = (to_path(x.name)[:-1] for op in some for x in op.operands if isinstance(x, Attribute))
        return list(filter(None, named))

    if not (own := places(members)):
        return made_up
    path = own[0][:-1]
    for other in own:
        path = common_prefix(path, other[:-1])
    is_below = len(path) > len(parent) and path[: len(parent)] == parent
    return path if is_below and sum(other[: len(path)] == path for other in places(ops)) == len(own) else None


def _words(ops: Sequence[Op]) -> tuple[str, str]:
    """A name for the class, and one for its instances."""
    kinds, last = " ".join(op.kind for op in ops), ops[-1]
    outer = any(
        x.op not in ops
        for op in ops[-2:]
        if op.kind in ("aten::add.Tensor", "aten::mul.Tensor")
        for x in values_read([op])
    )
    if "softmax" in kinds or "attention" in kinds:
        return ("TransformerLayer", "layer") if kinds.count("norm") > 1 else ("Attention", "attention")
    if outer and last.kind == "aten::mul.Tensor" and "pool" in kinds:
        return "SqueezeExcite", "gate"
    if outer:
        return "ResidualBlock", "block"
    return ("ConvBlock", "conv_block") if "conv" in kinds else ("Block", "block")
