"""One op in one call of its method, as a rule sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from unjit.passes.analysis.forms.network import Form, Network
from unjit.passes.ir import Arg, Op
from unjit.passes.ir.traits import base_of
from unjit.passes.ir.types import TENSOR


@dataclass
class Site:
    """The op and the forms of its arguments and results. A list result has one form, shared by all its items."""

    op: Op
    network: Network
    form_of: Callable[[Arg], Form]
    results: list[Form]

    @property
    def name(self) -> str:
        return base_of(self.op.kind).removeprefix("aten::")

    @property
    def result(self) -> Form:
        return self.results[0]

    @cached_property
    def source(self) -> Form:
        return self.form_of(next(iter(self.op.args.values())))

    @property
    def tensors(self) -> list[Form]:
        """The operands that are certainly tensors."""
        return [self.form_of(operand) for operand in self.op.operands if operand.type == TENSOR]

    def __getitem__(self, name: str) -> Form:
        return self.form_of(self.op.args[name])

    def listed(self, name: str) -> list[Form]:
        """The forms of the items of a list argument, if the list is written out in the op. Otherwise empty."""
        items = self.op.args[name]
        return list(map(self.form_of, items)) if type(items) is tuple else []


Rule = Callable[[Site], None]
