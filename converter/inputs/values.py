"""Make up values that can expose a fault: both signs, varied token ids, masks with padding."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from unjit.converter import limits
from unjit.converter.errors import InputError
from unjit.converter.inputs.specs import TensorSpec
from unjit.passes.ir import Attribute, Method, Value, leaves


def make_tensor(spec: TensorSpec, generator: torch.Generator, *, mask: bool = False) -> Tensor:
    size = math.prod(max(length, 1) for length in spec.shape) * max(spec.dtype.itemsize, 4)
    limits.require_memory(size, f"the input {spec}", limits.INPUT_COPIES)
    try:
        values = _values(spec, generator, mask)
        order = spec.order or range(len(spec.shape))
        return torch.empty_permuted(spec.shape, tuple(order), dtype=spec.dtype).copy_(values)
    except RuntimeError as error:
        raise InputError(f"cannot make the input {spec}: {error}") from error


def _values(spec: TensorSpec, generator: torch.Generator, mask: bool) -> Tensor:
    if spec.span and spec.is_integral:
        return torch.randint(int(spec.span[0]), int(spec.span[1]), spec.shape, generator=generator)
    if spec.is_integral or (mask and not spec.span):
        return _padding_mask(spec.shape)
    dtype = torch.promote_types(spec.dtype, torch.float32) if spec.dtype.itemsize > 1 else torch.float32
    if spec.span:
        share = torch.rand(spec.shape, dtype=dtype, generator=generator)
        return spec.span[0] * (1 - share) + spec.span[1] * share
    return torch.randn(spec.shape, dtype=dtype, generator=generator)


def _padding_mask(shape: tuple[int, ...]) -> Tensor:
    """Rows of ones that end in a varying number of zeros. A row of two or more elements has both values."""
    length = next((size for size in reversed(shape) if size != 1), 1)
    if length < 2:
        return torch.ones(shape)
    rows = torch.arange(math.prod(shape) // length)
    padding = 1 + (length // 4 + rows * 3) % (length // 2)
    return (torch.arange(length) < length - padding[:, None]).view(shape)


def with_token_range(spec: TensorSpec, rows: int | None) -> TensorSpec:
    if rows and not spec.span and spec.is_integral and spec.dtype != torch.bool:
        return replace(spec, span=(0, min(rows, torch.iinfo(spec.dtype).max)))
    return spec


# Ops whose results hold values of their first argument and no others.
_CARRIERS = frozenset(
    f"aten::{name}"
    for name in (
        *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute"),
        *("slice", "select", "narrow", "to", "clone", "contiguous", "detach", "__getitem__"),
    )
) | {"prim::Unpack"}


def embedding_rows(method: Method) -> dict[str, int]:
    """For each parameter whose values are looked up in an embedding, the rows of the smallest such table."""
    rows: dict[str, int] = {}

    def follow(method: Method, origins: dict[Value, str | Attribute]) -> None:
        def origin(arg: object) -> str | Attribute | None:
            return origins.get(arg) if isinstance(arg, Value) else arg if isinstance(arg, Attribute) else None

        for op in method.walk():
            if op.kind == "prim::Call":
                known = {param: origin(arg) for param, arg in zip(op.callee.body.params, op.args.values(), strict=True)}
                if any(isinstance(found, str) for found in known.values()):
                    follow(op.callee, {param: found for param, found in known.items() if found})
            elif op.kind.startswith(("aten::embedding", "aten::index.")) and "indices" in op.args:
                name, table = origin(leaves(op.args["indices"])[0]), origin(next(iter(op.args.values())))
                if isinstance(name, str) and isinstance(table, Attribute) and isinstance(table.value, Tensor):
                    rows[name] = min(len(table.value), rows.get(name, len(table.value)))
            elif op.kind.partition(".")[0] in _CARRIERS and (found := origin(next(iter(op.args.values())))):
                origins.update(dict.fromkeys(op.results, found))

    follow(method, dict(zip(method.body.params, method.keywords, strict=True)))
    return rows
