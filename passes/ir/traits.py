"""Facts that follow from an op's kind: PyTorch's schemas and tags, and corrections where those are incomplete."""

from __future__ import annotations

from functools import cache

import torch

from unjit.passes.ir.schemas import arguments_of, kernel_of, schema_of


def names(text: str) -> frozenset[str]:
    """The aten ops with these space-separated names."""
    return frozenset(f"aten::{name}" for name in text.split())


def base_of(kind: str) -> str:
    """The kind without its overload."""
    return kind.partition(".")[0]


CONVOLUTIONS = names("conv1d conv2d conv3d")
TRANSPOSED_CONVOLUTIONS = names("conv_transpose1d conv_transpose2d conv_transpose3d")
DROPOUTS = names("dropout feature_dropout alpha_dropout feature_alpha_dropout")
# With a known rank, these can be written as `n, c = x.shape` and `x[..., 0]`.
SPELLED_BY_RANK = ("aten::size.int", "aten::slice.Tensor", "aten::select.int")

_TRUSTED_NAMESPACES = ("aten::", "prim::", "quantized::")

# The argument that turns off an op's randomness, or its undeclared update of running statistics, when False or 0.
SWITCHES = ("train", "training", "use_input_stats", "dropout_p", "dropout")
UPDATES_STATISTICS = names(
    """batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm instance_norm
    batch_norm_update_stats"""
)

_ANNOUNCEMENTS = names("warn save wait") | {"prim::Print", "prim::RaiseException", "prim::TimePoint"}
_GLOBAL_WRITES = names("set_grad_enabled manual_seed seed backward grad") | {"prim::Enter", "prim::Exit"}
RESHAPES_IN_PLACE = names("set_ set_data resize_ resize_as_")


def is_size_query(kind: str) -> bool:
    return base_of(kind) in ("aten::size", "aten::dim", "aten::numel", "prim::shape") or kind == "aten::len.Tensor"


def is_trusted(kind: str) -> bool:
    """Whether the op is PyTorch's own, so that what this module says of it holds."""
    return kind.startswith(_TRUSTED_NAMESPACES) and schema_of(kind) is not None


@cache
def has_tag(kind: str, tag: torch.Tag) -> bool:
    return is_dispatched(kind) and tag in kernel_of(kind).tags


@cache
def is_dispatched(kind: str) -> bool:
    """Whether it is a tensor op, and not one of TorchScript's built-ins for numbers and containers."""
    return schema_of(kind) is not None and torch._C._dispatch_has_kernel(kind)


@cache
def is_composite(kind: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(kind, "CompositeImplicitAutograd")


@cache
def written_arguments(kind: str) -> tuple[str, ...]:
    declared = tuple(arg.name for arg in arguments_of(kind) if arg.alias_info and arg.alias_info.is_write)
    return declared or tuple(arg.name for arg in arguments_of(kind)[:1] if base_of(kind) in RESHAPES_IN_PLACE)


@cache
def is_view(kind: str) -> bool:
    """Whether the schema says that the result is, or may be, a view of an argument."""
    return not written_arguments(kind) and any(argument.alias_info for argument in arguments_of(kind))


@cache
def reshapes_in_place(kind: str) -> bool:
    """Whether it changes the sizes or strides of what it writes to, as `unsqueeze_` and any `out=` may."""
    has_out = any(argument.is_out for argument in arguments_of(kind))
    return has_out or base_of(kind) in RESHAPES_IN_PLACE or has_tag(kind, torch.Tag.inplace_view)


@cache
def is_random(kind: str) -> bool:
    takes_generator = any(argument.name == "generator" for argument in arguments_of(kind))
    return takes_generator or "dropout" in kind or has_tag(kind, torch.Tag.nondeterministic_seeded)


@cache
def is_announcement(kind: str) -> bool:
    """Whether the op exists to print, raise or wait. An op without results is assumed to be such an op."""
    schema = schema_of(kind)
    return base_of(kind) in _ANNOUNCEMENTS or schema is None or not schema.returns


def writes_global_state(kind: str) -> bool:
    return base_of(kind) in _GLOBAL_WRITES
