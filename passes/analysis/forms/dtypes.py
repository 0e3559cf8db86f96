"""Rules that relate the dtypes of an op's arguments and results, and exclude those for which the op raises.

Products and convolutions of empty tensors check no dtypes. Their results hold no value that could be wrong.
"""

from __future__ import annotations

from functools import cache

import torch

from unjit.passes.analysis.forms.network import COMPLEX, DTYPES, FLOATING, UNUSUAL, WHOLE, Cell, Choices, Form
from unjit.passes.analysis.forms.site import Rule, Site
from unjit.passes.ir import Arg, Attribute, Value

# An operand's standing in type promotion: a tensor with axes outranks a 0-d tensor, which outranks a number.
_NUMBER, _NO_AXES, _AXES = range(3)
_NUMBER_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float64, "complex": torch.complex128}


def unless_asked(rule: Rule, site: Site) -> None:
    asked = site.op.args.get("dtype")
    if asked is None:
        rule(site)
    elif site.name == "linalg_vector_norm":
        return  # the result is real even if a complex dtype is requested
    elif isinstance(asked, torch.dtype):
        site.result.is_of(asked)
    elif isinstance(asked, Value) and asked.op and asked.comes_from("prim::dtype"):
        site.network.one_of(site.result.dtype, site.form_of(asked.op.args["a"]).dtype)


def kept(site: Site) -> None:
    site.network.same(site.result.dtype, site.source.dtype)


def kept_with_indices(site: Site) -> None:
    if "other" in site.op.args:
        promoted(site)
        return
    kept(site)
    for indices in site.results[1:]:
        indices.is_of(torch.int64)


def always(dtype: torch.dtype, site: Site) -> None:
    site.result.is_of(dtype)


def _unless_whole(dtype: torch.dtype, instead: torch.dtype | Choices) -> torch.dtype | Choices:
    return instead if dtype in WHOLE else DTYPES if dtype is UNUSUAL else dtype


def for_whole(instead: torch.dtype | Choices, site: Site) -> None:
    """Integer and bool inputs give the dtype `instead`. Floating and complex dtypes are kept."""
    site.network.relate(site.result.dtype, _unless_whole, site.source.dtype, given=(instead,))


def _if_floating(dtype: torch.dtype) -> torch.dtype | Choices:
    return dtype if dtype in FLOATING else DTYPES - COMPLEX if dtype in WHOLE else DTYPES


def _real_part(dtype: torch.dtype) -> torch.dtype | Choices:
    return DTYPES - COMPLEX if dtype is UNUSUAL else dtype.to_real()


def kept_if_floating(site: Site) -> None:
    site.network.relate(site.result.dtype, _if_floating, site.source.dtype)


def like(names: str, site: Site) -> None:
    """These arguments must have the result's dtype."""
    for name in names.split():
        site.network.same(site.result.dtype, site[name].dtype)


def recurrent(site: Site) -> None:
    for result in site.results:
        site.network.one_of(result.dtype, *(form.dtype for form in site.listed("params")[:1] or [Form()]))


def _standing(rank: int) -> int:
    return _AXES if rank else _NO_AXES


def _operand(site: Site, arg: Arg) -> tuple[Cell, Cell]:
    """The operand's dtype and its standing in type promotion."""
    name = arg.type.name if isinstance(arg, (Value, Attribute)) else type(arg).__name__
    if name in _NUMBER_DTYPES or name == "number":
        dtypes = _NUMBER_DTYPES.values() if name == "number" else [_NUMBER_DTYPES[name]]
        return Cell(frozenset(dtypes)), Cell(frozenset({_NUMBER}))
    form, standing = site.form_of(arg), Cell(frozenset({_NO_AXES, _AXES}))
    site.network.relate(standing, _standing, form.rank)
    return form.dtype, standing


@cache
def _result_type(
    first: torch.dtype, first_standing: int, second: torch.dtype, second_standing: int, divides: bool = False
) -> torch.dtype | Choices:
    def sample(dtype: torch.dtype, standing: int) -> Arg:
        tensor = torch.ones([1] * (standing == _AXES), dtype=dtype)
        return tensor.item() if standing == _NUMBER else tensor

    if {first, second} & {UNUSUAL, torch.complex32}:
        return DTYPES
    try:
        result = torch.result_type(sample(first, first_standing), sample(second, second_standing))
    except RuntimeError:
        return DTYPES
    return torch.float32 if divides and result in WHOLE else result if result in DTYPES else UNUSUAL


def promotes_like_a_number(number: torch.dtype, dtypes: Choices, ranks: Choices, *, divides: bool) -> bool:
    """Whether a 0-d tensor gives the same dtype as the number in it, beside any tensor of these dtypes and ranks."""
    return all(
        _result_type(dtype, standing, number, _NO_AXES, divides)
        == _result_type(dtype, standing, number, _NUMBER, divides)
        for dtype in dtypes
        for standing in set(map(_standing, ranks))
    )


def promoted(site: Site) -> None:
    args = site.op.args
    first, second = (_operand(site, arg) for arg in [arg for name, arg in args.items() if name != "condition"][:2])
    if not isinstance(mode := args.get("rounding_mode"), (Value, Attribute)):
        divides = site.name in ("div", "true_divide") and mode is None
        site.network.relate(site.result.dtype, _result_type, *first, *second, given=(divides,))


def _common(first: torch.dtype, second: torch.dtype) -> torch.dtype | Choices:
    return _result_type(first, _AXES, second, _AXES)


def _joined(site: Site) -> Cell:
    dtype, *others = [form.dtype for form in site.listed("tensors") or [Form()]]
    for other in others:
        site.network.relate(both := Cell(DTYPES), _common, dtype, other)
        dtype = both
    return dtype


def einsum(site: Site) -> None:
    if "tensors" in site.op.args:
        site.network.relate(site.result.dtype, _if_floating, _joined(site))


def clamp(site: Site) -> None:
    bounds = list(site.op.args.values())[1:]
    if all(bound is None or type(bound) in (int, float) for bound in bounds):
        kept_if_floating(site)


def _counted(first: torch.dtype, second: torch.dtype) -> torch.dtype | Choices:
    return torch.int64 if first in WHOLE and second in WHOLE else DTYPES


def arange(site: Site) -> None:
    dtype = Cell(frozenset({torch.int64}))
    for bound in (site.op.args[name] for name in ("start", "end", "step") if name in site.op.args):
        if isinstance(bound, Value) and bound.op and bound.comes_from("aten::ScalarImplicit"):  # a size, in a trace
            bound = bound.op.args["a"]
        site.network.relate(both := Cell(DTYPES), _counted, dtype, _operand(site, bound)[0])
        dtype = both
    site.network.one_of(site.result.dtype, dtype)


def wrapped(site: Site) -> None:
    if str(getattr(site.op.args["a"], "type", "")) == "int":
        site.result.is_of(torch.int64)


def unknown(_site: Site) -> None:
    """Nothing is known about the result's dtype, unless the op is given a `dtype` argument."""


def real_part(site: Site) -> None:
    site.network.relate(site.result.dtype, _real_part, site.source.dtype)


def cat(site: Site) -> None:
    site.network.same(site.result.dtype, _joined(site))
