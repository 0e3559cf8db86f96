"""All that the passes know of one op, beyond what its schema says."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms.site import Rule
from unjit.passes.ir import Arg
from unjit.passes.ir.sizes import Size

Settings: TypeAlias = dict[str, Any]
Args: TypeAlias = Mapping[str, Arg]
Reader: TypeAlias = Callable[[Args], Settings | None]


class Trait(enum.Flag):
    # Aliasing. A composite op may return its input whatever its schema says, as `dropout` and `einsum` do.
    FRESH = enum.auto()  # the result never aliases an input
    UNDECLARED_VIEW = enum.auto()
    FORGETS_ITS_RESULT = enum.auto()  # its gradient does not need its result, so the result may be overwritten
    # Strides
    ORDER_BLIND = enum.auto()  # each element is copied or correctly rounded, so strides cannot change the values
    ROUNDS_ONCE = enum.auto()  # like ORDER_BLIND, but only in the simple cases that `ignores_strides` checks
    CONTIGUOUS = enum.auto()
    KEEPS_CONTIGUOUS = enum.auto()
    DENSE = enum.auto()  # its result fills its memory, in some order of the axes
    # Sizes
    UNEVEN = enum.auto()  # the result's sizes depend on values, although torch does not tag the op so
    TAKES_INTEGERS_AS_DATA = enum.auto()  # integer tensors are plain data to it, not sizes, counts or a mask
    READS_ONLY_SIZES = enum.auto()
    GIVES_PIECES = enum.auto()  # returns a list of tensors that have the same rank and dtype


class Layer(NamedTuple):
    """An `nn` layer that runs this one op, and how to read its settings from the op's arguments."""

    name: str
    copied: str = ""  # the arguments that are settings, as `name` or `setting=name`
    computed: Reader = lambda _: {}  # further settings, or None if the layer cannot run this op
    endings: tuple[str, ...] = ("",)  # suffixes of the op's kind: an overload such as `.int`, or `_` for in place
    guess: Reader | None = None  # for a layer that never runs: settings that match its stored tensors


IN_PLACE_TOO = ("", "_")


class Result(NamedTuple):
    """The shape and dtype of an op's result on the first example."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Makes a size for an axis whose length depends on values; takes the axis and optionally a node that holds the
    # length.
    unknown: Callable[..., Size]


@dataclass(frozen=True)
class Record:
    """What is known about one op. Without a field, the analyses assume nothing and torch's decomposition is lowered.

    `lower` gets the op's `Result`, or a list of them, and then its arguments in the order of the schema, with a node
    for each tensor. It returns nodes of the small op set, which are cast to the result's dtype.

    `decompose` gets the arguments as tensors, and computes the result with other torch ops. It is tried first.
    Both may return `NotImplemented`, and both get free sizes where there are any.
    """

    rank: Rule | None = None
    dtype: Rule | None = None
    sizes: shape_rules.Rule | None = None
    traits: Trait = Trait(0)  # noqa: RUF009
    layers: tuple[Layer, ...] = ()
    lower: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None

    def __call__(self, *more: Layer | Trait, **fields: Any) -> Record:
        """A record like this one, with further layers and traits, and other fields."""
        traits = functools.reduce(operator.or_, (each for each in more if isinstance(each, Trait)), self.traits)
        layers = (*self.layers, *(each for each in more if isinstance(each, Layer)))
        return replace(self, traits=traits, layers=layers, **fields)


OP = Record()


def each(names: str, record: Record) -> dict[str, Record]:
    """Give the same record to all these space-separated ops."""
    return dict.fromkeys(names.split(), record)


def weight_shape(weight: Arg) -> tuple[int, ...]:
    return tuple(weight.value.shape)


def when(**required: Any) -> Reader:
    return lambda a: {} if all(a.get(name, value) == value for name, value in required.items()) else None


def with_settings(base: Reader, **more: Any) -> Reader:
    return lambda a: None if (settings := base(a)) is None else settings | more


def axis_of(x: Any, dim: int) -> int:
    return int(dim) % max(len(x.shape), 1)


def per_axis(setting: Any, axes: int) -> tuple[Any, ...]:
    """Expand a setting to one value per axis. A single number applies to every axis."""
    values = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    return values * (axes // len(values))
