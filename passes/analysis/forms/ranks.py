"""Rules that relate the ranks of an op's arguments and results, and exclude those for which the op raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from unjit.passes.analysis.forms.network import RANKS, Cell, Form
from unjit.passes.analysis.forms.site import Rule, Site
from unjit.passes.ir import Arg, leaves
from unjit.passes.ir.types import TENSOR


def _at_least(form: Form, rank: int) -> None:
    form.rank.narrow(range(rank, len(RANKS)))


def _has_axes(form: Form, axes: Arg, *, takes_scalar: bool = False) -> None:
    """Require a rank that has these axes. `takes_scalar` is for ops that accept axis 0 or -1 of a 0-d tensor."""
    needed = max((axis + 1 if axis >= 0 else -axis for axis in leaves(axes) if type(axis) is int), default=0)
    if needed > takes_scalar:
        _at_least(form, needed)


def same(site: Site) -> None:
    for result in site.results:
        site.network.same(result.rank, site.source.rank)


def _plus(rank: int, more: int, least: int) -> int:
    return max(rank + more, least)


def _shift(site: Site, more: int, source: Form | None = None, least: int = -1) -> None:
    for result in site.results:
        site.network.relate(result.rank, _plus, (source or site.source).rank, given=(more, least))


def exactly(rank: int, site: Site) -> None:
    for result in site.results:
        result.rank.narrow([rank])


def only(ranks: Sequence[int], site: Site) -> None:
    site.source.rank.narrow(ranks)
    same(site)


def _fold(site: Site, function: Callable[[int, int], object], forms: list[Form]) -> Cell:
    rank = forms[0].rank if forms else Cell(RANKS)
    for form in forms[1:]:
        site.network.relate(both := Cell(RANKS), function, rank, form.rank)
        rank = both
    return rank


def broadcast(site: Site) -> None:
    if all(operand.type == TENSOR or "Tensor" not in str(operand.type) for operand in site.op.operands):
        highest = _fold(site, max, site.tensors)
        for result in site.results:
            site.network.same(result.rank, highest)


def along(site: Site) -> None:
    _has_axes(site.source, site.op.args["dim"])
    same(site)


def without_axis(site: Site) -> None:
    _has_axes(site.source, site.op.args["dim"])
    _shift(site, -1)


def transpose(site: Site) -> None:
    _has_axes(site.source, tuple(site.op.args.values())[1:], takes_scalar=True)
    same(site)


def permute(site: Site) -> None:
    only([len(dims)] if type(dims := site.op.args["dims"]) is tuple else list(RANKS), site)


def unsqueeze(site: Site) -> None:
    _has_axes(site.result, site.op.args["dim"])
    _shift(site, 1)


def _squeezed(rank: int) -> frozenset[int]:
    return frozenset({rank, rank - 1})


def _flattened(rank: int, first: int, last: int) -> int | None:
    rank = max(rank, 1)
    return rank - (last % rank - first % rank) if -rank <= min(first, last) and max(first, last) < rank else None


def flatten(site: Site) -> None:
    axes = site.op.args["start_dim"], site.op.args["end_dim"]
    if all(type(axis) is int for axis in axes):
        site.network.relate(site.result.rank, _flattened, site.source.rank, given=axes)


def unflatten(site: Site) -> None:
    if type(sizes := site.op.args["sizes"]) is tuple:
        _has_axes(site.source, site.op.args["dim"])
        _shift(site, len(sizes) - 1)


def sized(site: Site) -> None:
    """The op is given the sizes of its result."""
    sizes = next((site.op.args[name] for name in ("size", "shape", "repeats") if name in site.op.args), None)
    if type(sizes) is tuple:
        exactly(len(sizes), site)
        if site.name in ("expand", "repeat"):
            site.source.rank.narrow(range(len(sizes) + 1))


def reduce(site: Site) -> None:
    args = site.op.args
    axes, keeps = args.get("dim"), args.get("keepdim", False)
    if "other" in args:
        broadcast(site)
    elif keeps is True and axes not in (None, ()):
        _has_axes(site.source, axes, takes_scalar=True)
        same(site)
    elif keeps is False and axes is None:
        exactly(0, site)
    elif keeps is False and axes != () and all(type(axis) is int for axis in leaves(axes)):
        _has_axes(site.source, axes, takes_scalar=True)
        _shift(site, -len(leaves(axes)), least=0)


def _joined(first: int, second: int) -> int | None:
    """The rank of two concatenated tensors. The ranks may differ, since `cat` skips an empty 1-d tensor."""
    return max(first, second) if min(first, second) > 0 and (first == second or 1 in (first, second)) else None


def stack(site: Site) -> None:
    for form in site.listed("tensors"):
        _shift(site, 1, form)
    _at_least(site.result, 1)


def pad(site: Site) -> None:
    amounts, mode = site.op.args["pad"], site.op.args["mode"]
    if type(amounts) is tuple:
        _at_least(site.source, axes := len(amounts) // 2)
        if mode in ("reflect", "replicate", "circular"):
            site.source.rank.narrow([axes + 1, axes + 2])
    same(site)


def _multiplied(first: int, second: int) -> int | None:
    if not first or not second:
        return None
    return max(first, second) if min(first, second) > 1 else first + second - 2


def _linear_of(rank: int, weight: int) -> int | frozenset[int] | None:
    return None if not rank else rank if weight == 2 else RANKS


def _indexed(rank: int, index: int, dtype: torch.dtype) -> int | frozenset[int] | None:
    if dtype not in (torch.bool, torch.uint8):
        return rank - 1 + index if rank else None
    return RANKS if not index else rank - index + 1 if index <= rank else None


def indexing(site: Site) -> None:
    indices = site.op.args["indices"]
    if type(indices) is tuple and len(given := [index for index in indices if index is not None]) == 1:
        index = site.form_of(given[0])
        site.network.relate(kind := Cell(frozenset({torch.bool, torch.int64})), _kind_of_index, index.dtype)
        site.network.relate(site.result.rank, _indexed, site.source.rank, index.rank, kind)


def _kind_of_index(dtype: torch.dtype) -> torch.dtype:
    return torch.bool if dtype in (torch.bool, torch.uint8) else torch.int64


def recurrent(site: Site) -> None:
    if "batch_first" in site.op.args:
        site.network.relate(site.result.rank, _as_long, site.source.rank)


def _as_long(rank: int) -> int | frozenset[int]:
    return 3 if rank == 3 else RANKS


def einsum(site: Site) -> None:
    equation = site.op.args.get("equation")
    if isinstance(equation, str) and "->" in equation and "." not in equation:
        given, made = equation.replace(" ", "").split("->")
        exactly(len(made), site)
        for form, axes in zip(site.listed("tensors"), given.split(","), strict=False):
            form.rank.narrow([len(axes)])


def _if_equal(first: int, second: int) -> int | frozenset[int]:
    return first if first == second else RANKS


def attention(site: Site) -> None:
    site.network.same(site.result.rank, _fold(site, _if_equal, [site["query"], site["key"], site["value"]]))


def norm(site: Site) -> None:
    _at_least(site.source, 1)
    same(site)


def of_axis(site: Site) -> None:
    _has_axes(site.source, site.op.args["dim"])


def squeeze(site: Site) -> None:
    site.network.relate(site.result.rank, _squeezed, site.source.rank)


def like(name: str, site: Site) -> None:
    site.network.same(site.result.rank, site[name].rank)


def cat(site: Site) -> None:
    site.network.same(site.result.rank, _fold(site, _joined, site.listed("tensors")))


def embedding(site: Site) -> None:
    _shift(site, 1, site["indices"])


def linear(site: Site) -> None:
    site.network.relate(site.result.rank, _linear_of, site.source.rank, site["weight"].rank)


def matmul(site: Site) -> None:
    site.network.relate(site.result.rank, _multiplied, site.source.rank, site["other"].rank)


def spatial(axes: int) -> Rule:
    """The rule for an op over this many spatial axes, whose input may or may not have a batch axis."""
    return partial(only, [axes + 1, axes + 2])
