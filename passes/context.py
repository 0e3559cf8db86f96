"""What a pass may ask about the program that it rewrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from passes.effects import Effects
from passes.ir import Arg, Attribute, Block, Method, Op, Program, leaves
from passes.shapes import Given, Shapes
from passes.traits import is_size_query, is_trusted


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
    ) -> None:
        self.program = program
        self.examples = examples
        self.fast = fast
        self.shapes = Shapes(program, examples, lambda: self.effects, given=given, keeps_classes=not fast)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.program)

    def calls_of(self, method: Method) -> list[Op]:
        return self._references.get(method, [])

    def readers_of(self, attribute: Attribute) -> list[Op | Block]:
        """Those that name the attribute, once for each time that they do."""
        return [*self._references.get(attribute, ()), *self._returns.get(attribute, ())]

    def consumers_of(self, attribute: Attribute) -> list[Op | Block]:
        """The readers that look at more than its sizes."""
        return [user for user in self.readers_of(attribute) if not (isinstance(user, Op) and is_size_query(user.kind))]

    def is_entry(self, method: Method) -> bool:
        """Whether only the model's user calls it."""
        return method.owner is self.program.root and not self.calls_of(method)

    def is_first(self, method: Method) -> bool:
        """A pass over the whole program does its work when this method comes by."""
        return method is next(iter(self.program.root.methods.values()), None)

    def replace_with_literal(self, op: Op, literal: Arg) -> bool:
        """A tuple stands for a list that is only read, so it can replace no list that is changed or handed on."""
        if type(literal) is tuple:
            is_read = (isinstance(u, Op) and (u.kind == "prim::Unpack" or is_trusted(u.kind)) for u in op.result.users)
            if not all(is_read) or not self.effects.is_private(op.result):
                return False
        op.replace_with(literal)
        return True

    def refresh(self) -> None:
        """Forget what describes the ops, after a pass has changed them."""
        for name in ("effects", "_references", "_returns"):
            vars(self).pop(name, None)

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
