"""What a pass may ask about the program that it rewrites."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from types import ModuleType
from typing import Any, TypeAlias

from unjit.passes.analysis.effects import Effects, declare_pure
from unjit.passes.analysis.shapes import Given, Shapes
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Program, leaves
from unjit.passes.ir.traits import is_size_query, is_trusted
from unjit.passes.ir.types import TENSOR, Type


class Context:
    """The analyses, each made when it is first needed.

    `fast` allows results that are equal only within rounding, and puts speed before few classes.
    """

    def __init__(
        self,
        program: Program,
        examples: Sequence[tuple[Any, ...]] = (),
        *,
        given: Given = "nothing",
        fast: bool = False,
        helpers: ModuleType | None = None,
    ) -> None:
        self.program = program
        self.examples = examples
        self.fast = fast
        self.effectful: set[Op] = set()  # see `freeze`
        self._helpers, self._is_frozen = helpers, False
        self.shapes = Shapes(program, examples, lambda: self.effects, given=given, keeps_classes=not fast)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.program)

    def calls_of(self, method: Method) -> list[Op]:
        return self._references.get(method, [])

    def readers_of(self, attribute: Attribute) -> list[Op | Block]:
        """The ops and blocks that refer to the attribute, once for each reference."""
        return [*self._references.get(attribute, ()), *self._returns.get(attribute, ())]

    def consumers_of(self, attribute: Attribute) -> list[Op | Block]:
        """The readers of the attribute, except for those that only ask for its sizes."""
        return [user for user in self.readers_of(attribute) if not (isinstance(user, Op) and is_size_query(user.kind))]

    def is_entry(self, method: Method) -> bool:
        """Whether the method belongs to the root module and is called only from outside the model."""
        return method.owner is self.program.root and not self.calls_of(method)

    def helper(self, name: str) -> Callable[..., Any]:
        """A function that is copied into model.py."""
        declare_pure(function := getattr(self._helpers, name))
        return function

    def call_of_helper(self, name: str, args: Mapping[str, Arg], type: Type = TENSOR) -> Op:
        return Op("prim::CallPython", args, [type], callee=self.helper(name))

    def replace_with_literal(self, op: Op, literal: Arg) -> bool:
        """Replace the op's result by a literal, and return whether that was possible.

        A tuple literal stands for a read-only list, so it cannot replace a list that is changed or passed on.
        """
        if type(literal) is tuple:
            is_read = (isinstance(u, Op) and (u.kind == "prim::Unpack" or is_trusted(u.kind)) for u in op.result.users)
            if not all(is_read) or not self.effects.is_private(op.result):
                return False
        op.replace_with(literal)
        return True

    def refresh(self) -> None:
        """Drop the cached analyses, after a pass has changed the ops."""
        for name in () if self._is_frozen else ("effects", "_references", "_returns"):
            vars(self).pop(name, None)

    def freeze(self) -> None:
        """Stop updating the analyses, before passes that add ops unknown to them, such as jumps.

        Those passes must add to `effectful` each new op that may be neither dropped nor reordered.
        """
        self.refresh()
        self.effectful = {op for each in self.program.methods() for op in each.walk() if self.effects.has_effect(op)}
        self._is_frozen = True

    @cached_property
    def _references(self) -> dict[Method | Attribute, list[Op]]:
        references: dict[Method | Attribute, list[Op]] = {}
        for method in self.program.methods():
            for op in method.walk():
                for named in (op.callee, *op.operands):
                    if isinstance(named, (Method, Attribute)):
                        references.setdefault(named, []).append(op)
        return references

    @cached_property
    def _returns(self) -> dict[Attribute, list[Block]]:
        returns: dict[Attribute, list[Block]] = {}
        for method in self.program.methods():
            for block in (method.body, *(block for op in method.walk() for block in op.blocks)):
                for leaf in leaves(block.results):
                    if isinstance(leaf, Attribute):
                        returns.setdefault(leaf, []).append(block)
        return returns


Pass: TypeAlias = Callable[[Method, Context], int]  # gives the number of rewrites


def whole_program(rewrite: Callable[[Context], int]) -> Pass:
    """Turn a rewrite of the whole program into a pass. It runs once, when called for the root's first method."""

    @wraps(rewrite)
    def once(method: Method, context: Context) -> int:
        return rewrite(context) if method is next(iter(context.program.root.methods.values()), None) else 0

    return once
