"""One form per op: the spellings that torch has for one operation, as the one that passes know."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from unjit.passes.ir import Arg, Attribute
from unjit.passes.ir.schemas import bind
from unjit.passes.ir.types import TENSOR
from unjit.passes.ops.resizing import UPSAMPLE_MODES

Args: TypeAlias = dict[str, Arg]
Form: TypeAlias = tuple[str, Args]

_OPEN_END = 2**63 - 1


def _convolution(a: Args) -> Form | None:
    if type(a["stride"]) is not tuple or not isinstance(a["transposed"], bool):
        return None
    rank = len(a["stride"])
    if rank not in (1, 2, 3):
        return None
    shared = {name: a[name] for name in ("input", "weight", "bias", "stride", "padding", "dilation", "groups")}
    if not a["transposed"]:
        return f"aten::conv{rank}d", shared
    return f"aten::conv_transpose{rank}d{'' if rank == 1 else '.input'}", shared | {
        "output_padding": a["output_padding"]
    }


def _convolution_mode(a: Args) -> Form | None:
    return (f"aten::conv{len(a['stride'])}d.padding", a) if type(a["stride"]) is tuple else None


def _constant_pad(a: Args) -> Form | None:
    fill = a["value"]
    if not isinstance(fill, (int, float)) or (isinstance(fill, int) and float(fill) != fill):
        return None  # `pad` takes a float, which must hold the fill exactly
    return "aten::pad", {"self": a["self"], "pad": a["pad"], "value": float(fill)}


def _border_pad(mode: str, a: Args) -> Form:
    return "aten::pad", {"self": a["self"], "pad": a["padding"], "mode": mode}


def _slice(kind: str, a: Args) -> Form:
    if a["step"] != 1 and not (isinstance(a["step"], int) and a["step"] > 0):
        return kind, a
    return kind, a | {
        "start": None if a["start"] == 0 else a["start"],
        "end": None if a["end"] == _OPEN_END else a["end"],
    }


def _reshape_like(kind: str, a: Args) -> Form:
    return kind, dict(zip(("self", "size"), a.values(), strict=True))


def _upsample(kind: str, a: Args) -> Form | None:
    """Saving forgets the overload, and loading takes this one wherever a size was given."""
    if any(arg is not None for name, arg in a.items() if name.startswith("scales")):
        return None
    corners = {"align_corners": a["align_corners"]} if "align_corners" in a else {}
    return f"{kind}.vec", {"input": a["self"], "output_size": a["output_size"], "scale_factors": None} | corners


_UPSAMPLES = (
    *(f"aten::{op.removesuffix('.vec')}" for op in UPSAMPLE_MODES),
    "aten::_upsample_bilinear2d_aa",
    "aten::_upsample_bicubic2d_aa",
)
_FORMS: dict[str, Callable[[Args], Form | None]] = {
    "aten::_convolution": _convolution,
    "aten::_convolution.deprecated": _convolution,
    "aten::_convolution_mode": _convolution_mode,
    "aten::constant_pad_nd": _constant_pad,
    **{f"aten::reflection_pad{rank}d": partial(_border_pad, "reflect") for rank in (1, 2, 3)},
    **{f"aten::replication_pad{rank}d": partial(_border_pad, "replicate") for rank in (1, 2, 3)},
    **{kind: partial(_slice, kind) for kind in ("aten::slice.Tensor", "aten::slice.t", "aten::slice.str")},
    **{kind: partial(_upsample, kind) for kind in _UPSAMPLES},
    "aten::_unsafe_view": partial(_reshape_like, "aten::view"),
}


def rank_required(kind: str, args: Args) -> int | None:
    """What the op proves and its canonical form does not: a traced convolution takes no input without a batch axis."""
    if kind not in ("aten::_convolution", "aten::_convolution.deprecated", "aten::_convolution_mode"):
        return None
    if isinstance(weight := args["weight"], Attribute) and weight.type == TENSOR:
        return int(weight.value.dim())
    return len(stride) + 2 if type(stride := args["stride"]) is tuple and len(stride) > 1 else None


def canonical(kind: str, args: Args) -> Form:
    form = _FORMS[kind](args) if kind in _FORMS else None
    return (form[0], bind(form[0], **form[1])) if form else (kind, args)
