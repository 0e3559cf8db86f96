"""Checks that a program follows the rules of the IR."""

from __future__ import annotations

from collections import Counter

from unjit.passes.ir import Attribute, Block, Method, Module, Op, Program, Value, leaves
from unjit.passes.ir.schemas import arguments_of, schema_of


class MalformedError(AssertionError):
    """A pass or the reader broke a rule of the IR."""


def lint(program: Program) -> None:
    methods = set(program.methods())
    for method in methods:
        reads: Counter[Value] = Counter()
        defined = _lint_block(method.body, set(), reads)
        for value in defined:
            _require(value.use_count == reads[value], "the recorded users are out of date", value)
        for op in method.walk():
            _require(not isinstance(op.callee, Method) or op.callee in methods, "the callee is gone", op)
            for attribute in op.operands:
                if isinstance(attribute, Attribute):
                    _require(attribute.owner.attributes.get(attribute.name) is attribute, "an attribute is gone", op)
                    is_near = isinstance(method.owner, Module) and method.owner.contains(attribute.owner)
                    _require(is_near, "an attribute is not at or below the method's module", op)


def _require(holds: bool, fault: str, where: object) -> None:
    if not holds:
        raise MalformedError(f"{fault}: {where!r}")


def _lint_block(block: Block, visible: set[Value], reads: Counter[Value]) -> list[Value]:
    """Check the block, and return every value that it and its nested blocks define."""

    def read(args: tuple[object, ...], reader: object) -> None:
        for leaf in leaves(args):
            if isinstance(leaf, Value):
                _require(leaf in visible, f"{leaf!r} is read where it is not defined", reader)
                reads[leaf] += 1

    own, nested = list(block.params), []
    visible.update(own)
    for op in block.ops:
        _require(op.block is block, "the op is linked into another block", op)
        read(tuple(op.args.values()), op)
        _lint_signature(op)
        for inner in op.blocks:
            nested += _lint_block(inner, visible, reads)
        own += op.results
        visible.update(op.results)
    read(block.results, block.owner)
    visible.difference_update(own)
    return own + nested


def _lint_signature(op: Op) -> None:
    if op.kind == "prim::Call":
        _require(set(op.args) <= set(op.callee.keywords), "the arguments are not the callee's", op)
        _require(len(op.results) == len(op.callee.body.results), "the results are not the callee's", op)
    elif op.blocks:
        extra = op.kind == "prim::Loop"
        _require(all(len(b.results) == len(op.results) + extra for b in op.blocks), "a block's results differ", op)
    elif op.kind.startswith("aten::"):
        _require(schema_of(op.kind) is not None, "there is no such op", op)
        expected = [argument.name for argument in arguments_of(op.kind)]
        _require([name for name in op.args if name != "rest"] == expected, "the arguments are not the schema's", op)
