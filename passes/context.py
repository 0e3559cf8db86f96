"""What a pass may ask about the program that it rewrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from passes.effects import Effects
from passes.ir import Method, Program
from passes.shapes import Shapes


class Context:
    """The analyses, each made when it is first needed. `fast` allows results that are equal only within rounding."""

    def __init__(
        self, program: Program, examples: Sequence[tuple[Any, ...]] = (), *, static: bool = False, fast: bool = False
    ) -> None:
        self.program = program
        self.examples = examples
        self.fast = fast
        self.shapes = Shapes(program, examples, lambda: self.effects, static=static)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.program)

    def refresh(self) -> None:
        """Forget the effects, after a pass has changed the program."""
        vars(self).pop("effects", None)


Pass: TypeAlias = Callable[[Method, Context], int]  # gives the number of rewrites
