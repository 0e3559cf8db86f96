"""How an op's ranks hang together, and at which ones it raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from unjit.passes.analysis.forms.network import RANKS, Cell, Form
from unjit.passes.analysis.forms.site import Rule, Site, by_name
from unjit.passes.ir import Arg, leaves, traits
from unjit.passes.ir.types import TENSOR
from unjit.passes.layer_table import UPSAMPLE_MODES


def rank_rule(kind: str) -> Rule | None:
    rule = _RULES.get(kind) or _RULES.get(traits.base_of(kind))
    return rule or (_broadcast if traits.has_tag(kind, torch.Tag.pointwise) else None)


def _at_least(form: Form, rank: int) -> None:
    form.rank.narrow(range(rank, len(RANKS)))


def _has_axes(form: Form, axes: Arg, *, takes_scalar: bool = False) -> None:
    """Many ops take 0 and -1 as an axis of a 0-d tensor."""
    needed = max((axis + 1 if axis >= 0 else -axis for axis in leaves(axes) if type(axis) is int), default=0)
    if needed > takes_scalar:
        _at_least(form, needed)


def _same(site: Site) -> None:
    for result in site.results:
        site.network.same(result.rank, site.source.rank)


def _plus(rank: int, more: int, least: int) -> int:
    return max(rank + more, least)


def _shift(site: Site, more: int, source: Form | None = None, least: int = -1) -> None:
    for result in site.results:
        site.network.relate(result.rank, _plus, (source or site.source).rank, given=(more, least))


def _exactly(rank: int, site: Site) -> None:
    for result in site.results:
        result.rank.narrow([rank])


def _only(ranks: Sequence[int], site: Site) -> None:
    site.source.rank.narrow(ranks)
    _same(site)


def _fold(site: Site, function: Callable[[int, int], object], forms: list[Form]) -> Cell:
    rank = forms[0].rank if forms else Cell(RANKS)
    for form in forms[1:]:
        site.network.relate(both := Cell(RANKS), function, rank, form.rank)
        rank = both
    return rank


def _broadcast(site: Site) -> None:
    if all(operand.type == TENSOR or "Tensor" not in str(operand.type) for operand in site.op.operands):
        highest = _fold(site, max, site.tensors)
        for result in site.results:
            site.network.same(result.rank, highest)


def _along(site: Site) -> None:
    _has_axes(site.source, site.op.args["dim"])
    _same(site)


def _without_axis(site: Site) -> None:
    _has_axes(site.source, site.op.args["dim"])
    _shift(site, -1)


def _transpose(site: Site) -> None:
    _has_axes(site.source, tuple(site.op.args.values())[1:], takes_scalar=True)
    _same(site)


def _permute(site: Site) -> None:
    _only([len(dims)] if type(dims := site.op.args["dims"]) is tuple else list(RANKS), site)


def _unsqueeze(site: Site) -> None:
    _has_axes(site.result, site.op.args["dim"])
    _shift(site, 1)


def _squeezed(rank: int) -> frozenset[int]:
    return frozenset({rank, rank - 1})


def _flattened(rank: int, first: int, last: int) -> int | None:
    rank = max(rank, 1)
    return rank - (last % rank - first % rank) if -rank <= min(first, last) and max(first, last) < rank else None


def _flatten(site: Site) -> None:
    axes = site.op.args["start_dim"], site.op.args["end_dim"]
    if all(type(axis) is int for axis in axes):
        site.network.relate(site.result.rank, _flattened, site.source.rank, given=axes)


def _unflatten(site: Site) -> None:
    if type(sizes := site.op.args["sizes"]) is tuple:
        _has_axes(site.source, site.op.args["dim"])
        _shift(site, len(sizes) - 1)


def _sized(site: Site) -> None:
    """The op is given the sizes of its result."""
    sizes = next((site.op.args[name] for name in ("size", "shape", "repeats") if name in site.op.args), None)
    if type(sizes) is tuple:
        _exactly(len(sizes), site)
        if site.name in ("expand", "repeat"):
            site.source.rank.narrow(range(len(sizes) + 1))


def _reduce(site: Site) -> None:
    args = site.op.args
    axes, keeps = args.get("dim"), args.get("keepdim", False)
    if "other" in args:
        _broadcast(site)
    elif keeps is True and axes not in (None, ()):
        _has_axes(site.source, axes, takes_scalar=True)
        _same(site)
    elif keeps is False and axes is None:
        _exactly(0, site)
    elif keeps is False and axes != () and all(type(axis) is int for axis in leaves(axes)):
        _has_axes(site.source, axes, takes_scalar=True)
        _shift(site, -len(leaves(axes)), least=0)


def _joined(first: int, second: int) -> int | None:
    """`cat` skips an empty tensor of one axis."""
    return max(first, second) if min(first, second) > 0 and (first == second or 1 in (first, second)) else None


def _stack(site: Site) -> None:
    for form in site.listed("tensors"):
        _shift(site, 1, form)
    _at_least(site.result, 1)


def _pad(site: Site) -> None:
    amounts, mode = site.op.args["pad"], site.op.args["mode"]
    if type(amounts) is tuple:
        _at_least(site.source, axes := len(amounts) // 2)
        if mode in ("reflect", "replicate", "circular"):
            site.source.rank.narrow([axes + 1, axes + 2])
    _same(site)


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


def _index(site: Site) -> None:
    indices = site.op.args["indices"]
    if type(indices) is tuple and len(given := [index for index in indices if index is not None]) == 1:
        index = site.form_of(given[0])
        site.network.relate(kind := Cell(frozenset({torch.bool, torch.int64})), _kind_of_index, index.dtype)
        site.network.relate(site.result.rank, _indexed, site.source.rank, index.rank, kind)


def _kind_of_index(dtype: torch.dtype) -> torch.dtype:
    return torch.bool if dtype in (torch.bool, torch.uint8) else torch.int64


def _recurrent(site: Site) -> None:
    if "batch_first" in site.op.args:
        site.network.relate(site.result.rank, _as_long, site.source.rank)


def _as_long(rank: int) -> int | frozenset[int]:
    return 3 if rank == 3 else RANKS


def _einsum(site: Site) -> None:
    equation = site.op.args["equation"]
    if isinstance(equation, str) and "->" in equation and "." not in equation:
        given, made = equation.replace(" ", "").split("->")
        _exactly(len(made), site)
        for form, axes in zip(site.listed("tensors"), given.split(","), strict=False):
            form.rank.narrow([len(axes)])


def _if_equal(first: int, second: int) -> int | frozenset[int]:
    return first if first == second else RANKS


def _attention(site: Site) -> None:
    site.network.same(site.result.rank, _fold(site, _if_equal, [site["query"], site["key"], site["value"]]))


def _norm(site: Site) -> None:
    _at_least(site.source, 1)
    _same(site)


_SPATIAL = "conv{0}d conv_transpose{0}d max_pool{0}d max_pool{0}d_with_indices avg_pool{0}d"
_RULES: dict[str, Rule] = by_name(
    [
        (
            """to type_as cpu contiguous clone detach alias lift_fresh softmax log_softmax flip roll cumsum cumprod tril
            triu sort argsort topk prelu glu relu6 selu gelu hardswish hardtanh leaky_relu log_sigmoid dropout
            feature_dropout alpha_dropout feature_alpha_dropout zeros_like ones_like full_like empty_like rand_like
            randn_like pixel_shuffle pixel_unshuffle channel_shuffle movedim moveaxis t numpy_T index_put scatter
            dequantize quantize_per_tensor adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
            adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d _weight_norm""",
            _same,
        ),
        (
            "__and__ __or__ __xor__ floor_divide rsub where.self where.ScalarSelf where.ScalarOther where.Scalar",
            _broadcast,
        ),
        ("slice narrow split split_with_sizes chunk unsafe_chunk", _along),
        ("size.int", lambda site: _has_axes(site.source, site.op.args["dim"])),
        ("select unbind", _without_axis),
        ("transpose swapaxes swapdims", _transpose),
        ("permute", _permute),
        ("unsqueeze", _unsqueeze),
        ("squeeze.dim", lambda site: site.network.relate(site.result.rank, _squeezed, site.source.rank)),
        ("flatten.using_ints", _flatten),
        ("unflatten.int", _unflatten),
        ("view reshape expand repeat zeros ones full empty rand randn new_zeros new_ones new_full new_empty", _sized),
        ("view_as reshape_as expand_as", lambda site: site.network.same(site.result.rank, site["other"].rank)),
        ("sum mean prod amax amin max min argmax argmin var std logsumexp linalg_vector_norm any all", _reduce),
        ("cat", lambda site: site.network.same(site.result.rank, _fold(site, _joined, site.listed("tensors")))),
        ("stack", _stack),
        ("pad", _pad),
        ("index.Tensor", _index),
        ("index_select", _same),
        ("gather", lambda site: site.network.same(site.result.rank, site["index"].rank)),
        ("embedding", lambda site: _shift(site, 1, site["indices"])),
        (
            "linear",
            lambda site: site.network.relate(site.result.rank, _linear_of, site.source.rank, site["weight"].rank),
        ),
        (
            "matmul",
            lambda site: site.network.relate(site.result.rank, _multiplied, site.source.rank, site["other"].rank),
        ),
        ("einsum", lambda site: _einsum(site) if "equation" in site.op.args else None),
        ("scaled_dot_product_attention", _attention),
        ("batch_norm instance_norm group_norm layer_norm rms_norm", _norm),
        ("lstm gru rnn_tanh rnn_relu", _recurrent),
        ("tensor.int tensor.float tensor.bool scalar_tensor", partial(_exactly, 0)),
        ("arange linspace randperm masked_select nonzero_numpy where _shape_as_tensor", partial(_exactly, 1)),
        ("addmm nonzero eye outer", partial(_exactly, 2)),
        ("baddbmm", partial(_exactly, 3)),
        ("mm", partial(_only, [2])),
        ("bmm", partial(_only, [3])),
        ("grid_sampler", partial(_only, [4, 5])),
        ("mT", partial(_only, [0, *range(2, len(RANKS))])),
        *((_SPATIAL.format(axes), partial(_only, [axes + 1, axes + 2])) for axes in (1, 2, 3)),
        *((op, partial(_only, [int(op[-6]) + 2])) for op in UPSAMPLE_MODES),
    ]
) | {"prim::NumToTensor": partial(_exactly, 0), "torchvision::nms": partial(_exactly, 1)}
