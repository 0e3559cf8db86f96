"""Find an extra input size for verifying a file with free sizes: one that the file accepts and no example has."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from unjit.converter.targets.calls import Sample
from unjit.converter.targets.job import Job
from unjit.converter.verify.sizes import other_parity, same_divisors
from unjit.passes.ir.conditions import summarised
from unjit.passes.ir.sizes import Term, mapped, substituted
from unjit.passes.small.graph import Graph

_STEPS = (1, 2, 3, *(2**power for power in range(2, 9)))


def free_leaves(graph: Graph) -> list[Term]:
    """The free input sizes that are not derived from other sizes."""
    return [leaf for leaf in graph.readings if not leaf.from_data and leaf not in graph.guards.replaced]


def further_sizes(graph: Graph, doubtful: Collection[Term] = ()) -> dict[Term, int]:
    """A value for each free size. As many as possible differ from all the examples.

    A size is `doubtful` if nobody declared it free. Such a size changes only if one of the usual guesses meets the
    guards, so that a classifier whose last layer happens to take 193 to 224 pixels keeps its fixed size.
    """
    leaves, conditions = free_leaves(graph), [each.condition for each in summarised(graph.guards.listed())]

    def holds(sizes: Mapping[Term, int]) -> bool:
        known: dict[Any, Any] = {}
        try:
            own = (each for each in conditions if not each.from_data)
            return all(substituted(each, sizes.__getitem__, known) for each in own) and min(sizes.values()) > 0
        except ArithmeticError:
            return False

    smallest = min(range(graph.guards.examples), key=lambda at: sum(leaf.values[at] or 1 << 30 for leaf in leaves))
    sizes = {leaf: leaf.values[smallest] for leaf in leaves}
    for twin, leaf in enumerate(leaves):
        choices = (sizes | {leaf: size} for size in _candidates(leaf, twin, is_doubtful=leaf in doubtful))
        sizes = next(filter(holds, choices), sizes)
    stuck = [leaf for leaf in leaves if sizes[leaf] in leaf.values and leaf not in doubtful]
    together = sizes | {leaf: 2 * max(leaf.values) - min(leaf.values) for leaf in stuck}
    return together if stuck and holds(together) else sizes


def _candidates(leaf: Term, twin: int, *, is_doubtful: bool) -> Iterator[int]:
    low, high = min(leaf.values), max(leaf.values)
    sizes = [other_parity(low, twin % 3), other_parity(low, 0), same_divisors(low, twin)]
    if not is_doubtful:
        sizes += [*(low + sign * step for step in _STEPS for sign in (1, -1)), 2 * high - low, 2 * low - high]
    return (size for size in sizes if size not in leaf.values)


def further_sample(job: Job, graph: Graph, sizes: Mapping[Term, int]) -> Sample | None:
    """None if these are the sizes of an example, or if the source rejects them."""
    if all(size in leaf.values for leaf, size in sizes.items()):
        return None
    shapes = mapped(graph.guards.current, tuple(node.shape for node in graph.inputs))
    return job.sample_at(mapped(lambda size: substituted(size, sizes.__getitem__, {}), shapes))
