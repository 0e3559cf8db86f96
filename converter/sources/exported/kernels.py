"""The op of the IR that a node of an exported program stands for."""

from __future__ import annotations

import torch

from unjit.converter.sources.canonical import canonical
from unjit.converter.sources.exported.builder import Builder, type_of
from unjit.passes.ir import Arg, Attribute, Value
from unjit.passes.ir.schemas import arguments_of, bind, defaults_of, overloads_of
from unjit.passes.ir.traits import base_of
from unjit.passes.ir.types import FLOAT, INT, TENSOR

Args = dict[str, Arg]

_RENAMED = {
    "aten::sym_size.int": "aten::size.int",
    "aten::sym_stride.int": "aten::stride.int",
    "aten::sym_numel": "aten::numel",
    "aten::sym_storage_offset": "aten::storage_offset",
    "aten::lift_fresh_copy": "aten::clone",
    "aten::is_nonzero": "aten::Bool.Tensor",
}
# What `run_decompositions` makes of these layers. Each runs the same kernel, and has further results.
_WHOLE = {
    "aten::_native_batch_norm_legit_no_training": ("aten::batch_norm", {"training": False, "cudnn_enabled": True}),
    "aten::native_layer_norm": ("aten::layer_norm", {}),
    **{f"aten::max_pool{rank}d_with_indices": (f"aten::max_pool{rank}d", {}) for rank in (1, 2, 3)},
}


def as_in_a_trace(b: Builder, kind: str, given: Args, *, needs_only_the_first: bool) -> tuple[str, Args]:
    """With all the arguments of the schema, each of the type that it declares."""
    if kind in _RENAMED:
        return _RENAMED[kind], bind(_RENAMED[kind], *given.values())
    if kind in _WHOLE and needs_only_the_first:
        kind, given = _WHOLE[kind][0], given | _WHOLE[kind][1]
    args = bind(kind, **given)
    if kind == "aten::convolution" and len(args["stride"]) in (1, 2, 3):
        return canonical("aten::_convolution", args)
    adds_a_bias = kind == "aten::addmm" and isinstance(args["self"], Attribute) and args["self"].value.dim() == 1
    if adds_a_bias and (weight := _transposed_weight(args["mat2"])) and args["beta"] == args["alpha"] == 1:
        return "aten::linear", bind("aten::linear", args["mat1"], weight, args["self"])
    if numbers := [a.name for a in arguments_of(kind) if str(a.type) == "Tensor" and type_of(args[a.name]) != TENSOR]:
        kind, args = _for_numbers(b, kind, args, numbers)
    for formal in arguments_of(kind):
        if str(formal.type) in ("float", "Optional[float]") and type_of(args[formal.name]) == INT:
            number = args[formal.name]
            args[formal.name] = float(number) if isinstance(number, int) else b.number("float", number)
    return canonical(kind, args)


def _transposed_weight(arg: Arg) -> Attribute | None:
    is_turned = isinstance(arg, Value) and arg.op and arg.comes_from("aten::permute") and arg.op.args["dims"] == (1, 0)
    return arg.op.args["self"] if is_turned and isinstance(arg.op.args["self"], Attribute) else None


def _for_numbers(b: Builder, kind: str, args: Args, numbers: list[str]) -> tuple[str, Args]:
    """A graph gives `add.Tensor` a number where Python code had one."""
    wanted = [(each.name, "number" if each.name in numbers else str(each.type)) for each in arguments_of(kind)]
    for schema in overloads_of(base_of(kind)):
        other = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        if [str(each.type) for each in schema.arguments] == [type for _, type in wanted]:
            return other, dict(zip((each.name for each in schema.arguments), args.values(), strict=True))
    for name in numbers:
        dtype = {INT: torch.int64, FLOAT: torch.float64}.get(type_of(args[name]), torch.bool)
        args[name] = b.op("aten::scalar_tensor", args[name], dtype=dtype)
    return kind, args


def takes(kind: str, given: Args) -> bool:
    names = {formal.name for formal in arguments_of(kind)}
    return names >= given.keys() and names <= given.keys() | defaults_of(kind).keys()
