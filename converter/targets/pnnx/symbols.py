"""What stands for a tensor, or for a number that is not known in advance, while a model is followed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.pnnx.graph import Operand
from unjit.passes.ir.types import Instance, Member, Type


@dataclass
class Form:
    """A node that is still to be added. `args` become parameters, or inputs by keyword if they hold a `Symbol`."""

    type: str
    args: dict[str, Any] = field(default_factory=dict)
    inputs: list[Any] = field(default_factory=list)  # by position
    weights: dict[str, Tensor] = field(default_factory=dict)
    name: str = ""


@dataclass
class View:
    """How a tensor was made from the one whose memory it shares."""

    base: Symbol
    op: str  # aten's name, without namespace and overload
    args: dict[str, Any]
    form: Form
    siblings: list[Symbol]  # all the results of that op


@dataclass(eq=False)
class Symbol:
    samples: list[Any]  # its value in each example call
    constant: bool = False
    from_data: bool = False  # it depends on the values in the inputs, and not only on their sizes
    irregular: bool = False  # its sizes do too
    name: str = ""
    view: View | None = None
    operand: Operand | None = None
    version: int = 0  # for a root, the writes to its memory; for a view, those that its operand has seen
    spoiled_by: str = ""  # a write that the graph cannot express

    @property
    def root(self) -> Symbol:
        return self.view.base.root if self.view else self

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.samples[0], Tensor)

    @property
    def dtype(self) -> torch.dtype:
        return self.samples[0].dtype

    @property
    def sizes(self) -> tuple[int | None, ...]:
        """A size is taken as fixed if all the examples agree on it."""
        axes = zip(*(sample.shape for sample in self.samples), strict=False)
        return tuple(axis[0] if len(set(axis)) == 1 and not self.irregular else None for axis in axes)

    def new_operand(self) -> Operand:
        return Operand(self.sizes, self.dtype) if self.is_tensor else Operand()


def symbols_in(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, Instance):
        yield from symbols_in(value.fields)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from symbols_in(item)


def is_constant(value: Any) -> bool:
    return all(symbol.root.constant for symbol in symbols_in(value))


def map_items(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a container or an object with each item changed. Anything else stays as it is."""
    if isinstance(value, Instance):
        return replace(value, fields=map_items(change, value.fields))
    if isinstance(value, dict):
        return {key: change(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(change, value))
    return value


def sample_of(value: Any, example: int = 0) -> Any:
    return value.samples[example] if isinstance(value, Symbol) else map_items(lambda x: sample_of(x, example), value)


def is_instance(sample: Any, wanted: Type) -> bool:
    if isinstance(sample, Instance | Member):
        return wanted.definition is (sample.definition if isinstance(sample, Instance) else sample.enum)
    if wanted.name in ("Optional", "Union"):
        return any(is_instance(sample, item) for item in wanted.items) or (sample is None and wanted.name == "Optional")
    if wanted.name != ("Tensor" if isinstance(sample, Tensor) else "None" if sample is None else type(sample).__name__):
        return wanted.name == "Any"
    if isinstance(sample, tuple):
        return len(sample) == len(wanted.items) and all(map(is_instance, sample, wanted.items))
    parts = [sample, sample.values()] if isinstance(sample, dict) else [sample]
    return all(is_instance(item, type) for part, type in zip(parts, wanted.items, strict=False) for item in part)
