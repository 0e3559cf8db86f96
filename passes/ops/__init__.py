"""One record for each op, in a file for each family. `record.py` says what a record holds."""

from __future__ import annotations

from functools import cache

import torch

from unjit.passes.ir import traits
from unjit.passes.ir.schemas import arguments_of
from unjit.passes.ops import (
    activations,
    arithmetic,
    attention,
    convolutions,
    creation,
    functions,
    indexing,
    layout,
    losses,
    norms,
    ordering,
    packing,
    pools,
    products,
    recurrent,
    reductions,
    regions,
    resizing,
    spectra,
    views,
)
from unjit.passes.ops.record import OP, Record, Trait

__all__ = ["LAYERS", "RECORDS", "Trait", "has_trait", "is_uneven", "record_of", "shared_arguments"]

FAMILIES = (
    views, layout, indexing, creation, arithmetic, functions, activations, reductions, ordering, products, attention,
    convolutions, norms, pools, resizing, regions, recurrent, packing, spectra, losses,
)  # fmt: skip
# Keyed by the op's name, or by one of its overloads. A name without a namespace is in `aten`.
RECORDS: dict[str, Record] = {
    name if "::" in name else f"aten::{name}": record for family in FAMILIES for name, record in family.RECORDS.items()
}
# By the name of the layer's class, and the kind of its op.
LAYERS = {
    (layer.name, name + ending): layer
    for name, record in RECORDS.items()
    for layer in record.layers
    for ending in layer.endings
}


@cache
def record_of(kind: str, *, or_its_twin: bool = False) -> Record:
    """The op's record. With `or_its_twin`, an in-place op without one gets that of its out-of-place version."""
    base = traits.base_of(kind)
    twin = RECORDS.get(base.removesuffix("_")) if or_its_twin else None
    return RECORDS.get(kind) or RECORDS.get(base) or twin or OP


def has_trait(kind: str, trait: Trait, *, or_its_twin: bool = False) -> bool:
    return trait in record_of(kind, or_its_twin=or_its_twin).traits


def is_uneven(kind: str) -> bool:
    """Whether the sizes of its result may depend on the values in its arguments."""
    return has_trait(kind, Trait.UNEVEN) or traits.has_tag(kind, torch.Tag.dynamic_output_shape)


@cache
def shared_arguments(kind: str) -> tuple[str, ...]:
    """The arguments that may share memory with the results, or afterwards with each other."""
    arguments, base = arguments_of(kind), traits.base_of(kind)
    declared = tuple(argument.name for argument in arguments if argument.alias_info)
    is_secretive = has_trait(kind, Trait.UNDECLARED_VIEW) or base in traits.RESHAPES_IN_PLACE or "sparse" in base
    is_candid = traits.is_dispatched(kind) and not is_secretive
    if is_candid and (declared or has_trait(kind, Trait.FRESH) or not traits.is_composite(kind)):
        return declared
    return tuple(argument.name for argument in arguments)
