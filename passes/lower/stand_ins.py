"""Let torch's own code compute with free sizes.

Composite ops and decompositions ask a tensor for its sizes. So they get a stand-in, whose sizes are `torch.SymInt`s.
Torch passes every operation on a `SymInt` to its node. `_Node` implements them with the sizes of `ir/sizes.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unjit.passes.ir.conditions import Wording
from unjit.passes.ir.guards import pinned
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    FUNCTIONS,
    Symbolic,
    apply,
    kind_of,
    mapped,
    product_of,
)
from unjit.passes.small.graph import Shape

_METHODS = {op: op for op in FUNCTIONS} | {f"sym_{op}": op for op in FUNCTIONS}
_METHODS |= {"int_truediv": "truediv", "float_truediv": "truediv", "int_floordiv": "floordiv"}
_METHODS |= {"float_pow": "pow", "pow_by_natural": "pow", "and_": "and", "or_": "or"}
_CLASSES: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


class _Node:
    """Implements the part of torch's `SymNode` interface that torch's ops use."""

    constant = _hint = None

    def __init__(self, value: Any) -> None:
        self.value = self.expr = value
        self.shape_env = self  # for `guard_or_false` and similar functions

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _METHODS:
            return lambda *others: _Node(apply(_METHODS[name], self.value, *(x.value for x in others if x is not None)))
        if name.startswith("wrap_"):
            return _Node
        if name.startswith("is_channels_last") or name in ("is_contiguous", "is_non_overlapping_and_dense"):
            return lambda *_: _Node("channels_last" not in name)
        raise AttributeError(name)

    def is_int(self) -> bool:
        return kind_of(self.value) is int

    def is_float(self) -> bool:
        return kind_of(self.value) is float

    def is_bool(self) -> bool:
        return kind_of(self.value) is bool

    def is_constant(self) -> bool:
        return not isinstance(self.value, Symbolic)

    def is_symbolic(self) -> bool:
        return isinstance(self.value, Symbolic)

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return self.is_constant()  # given a hint, torch would add needless guards based on the example

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def clone(self) -> _Node:
        return self

    def guard_int(self, *_: Any) -> Any:
        return pinned(self.value)

    guard_float = int_ = guard_int

    def guard_bool(self, *_: Any) -> bool:
        return self.value.guards.decide(self.value) if isinstance(self.value, Symbolic) else self.value

    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, *_: Any) -> bool:
        if isinstance(self.value, Symbolic):
            self.value.guards.require(self.value)
        return self.value is not False

    def _maybe_evaluate_static(self, condition: Any) -> bool | None:
        condition = condition.guards.current(condition) if isinstance(condition, Symbolic) else condition
        return None if isinstance(condition, Symbolic) else condition

    def evaluate_sym_node(self, node: _Node, *, fallback_value: bool, **_: Any) -> bool:
        """The condition's value if known, else the fallback. Torch calls this where the fallback is always safe."""
        known = self._maybe_evaluate_static(node.value)
        return fallback_value if known is None else known

    def guard_or_false(self, *_: Any) -> bool:
        return self.evaluate_sym_node(self, fallback_value=False)

    statically_known_true = guard_or_false

    def guard_or_true(self, *_: Any) -> bool:
        return self.evaluate_sym_node(self, fallback_value=True)

    def _graph_repr(self) -> Any:
        return Wording().text(self.value)

    str = _graph_repr


class StandIn(Tensor):
    """A tensor with symbolic sizes and no memory. It claims to be contiguous, and needs a dispatch mode to run ops."""

    example: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Limit("a direct read of a tensor's memory")

    def __repr__(self) -> str:  # type: ignore[override]
        """torch's own would raise while it holds a guard, which switches autograd off whenever it is finally freed."""
        return f"tensor(..., size={tuple(self.shape)})"


def stand_in(tensor: Tensor, shape: Shape) -> StandIn:
    strides = [product_of(shape[axis + 1 :]) for axis in range(len(shape))]
    with torch.inference_mode(tensor.is_inference()):  # a view of a weight has to be an ordinary tensor
        result = Tensor._make_wrapper_subclass(
            StandIn, for_torch(list(shape)), for_torch(strides), 0, dtype=tensor.dtype, storage_size=0
        )
    result.example = tensor
    return result


def for_torch(value: Any) -> Any:
    return mapped(lambda number: _CLASSES[number.kind](_Node(number)), value)


def from_torch(value: Any) -> Any:
    """Unwrap a stand-in to the example's tensor, and a torch symbolic number to ours."""
    if isinstance(value, StandIn):
        return value.example
    return value.node.value if type(value) in _CLASSES.values() else value
