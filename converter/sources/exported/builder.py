"""Append the ops of an exported program to one flat method, and note the module that each came from."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import Any

from unjit.converter.sources.canonical import canonical
from unjit.converter.sources.flat.paths import Path
from unjit.passes.ir import Arg, Attribute, Block, Op, Value
from unjit.passes.ir.schemas import arguments_of, bind, overloads_of
from unjit.passes.ir.types import BOOL, FLOAT, INT, NONE, STR, TENSOR, Type

Calls = dict[Path, str]  # the modules that an op stands in, from the outermost, each with a name for that call of it

_OF_LITERALS = {bool: BOOL, int: INT, float: FLOAT, complex: Type("complex"), str: STR, type(None): NONE}
# By the name in a graph, or the class in a condition. The overload goes by the types of the operands.
_ON_NUMBERS = {
    **{name: f"aten::{name}" for name in "add sub mul floordiv neg eq ne lt le gt ge floor ceil sqrt round".split()},  # noqa: SIM905
    "truediv": "aten::div", "mod": "aten::remainder", "pow": "aten::pow", "and_": "aten::__and__",
    "or_": "aten::__or__",
    "lshift": "aten::__lshift__", "rshift": "aten::__rshift__", "not": "aten::__not__", "max": "prim::max",
    "min": "prim::min", "abs": "prim::abs", "int": "aten::Int", "trunc": "aten::Int", "float": "aten::Float",
}  # fmt: skip
_OF_SYNTAX = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.USub: "neg", ast.Not: "not", ast.And: "and_", ast.Or: "or_", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_OPPOSITES = {
    f"aten::{a}.int": f"aten::{b}.int" for pair in ("eq ne", "lt ge", "gt le") for a, b in permutations(pair.split())
}


def type_of(arg: Arg) -> Type:
    return arg.type if isinstance(arg, Value | Attribute) else _OF_LITERALS[type(arg)]


class Builder:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.calls: Calls = {}  # of the ops that are added now
        self.origins: dict[Op, Calls] = {}

    def add(self, kind: str, args: Mapping[str, Arg], types: Sequence[Type], **more: Any) -> Op:
        op = self.block.append(Op(kind, args, types, **more))
        self.origins[op] = self.calls
        return op

    def op(self, kind: str, *args: Arg, type: Type = TENSOR, **keywords: Arg) -> Value:
        return self.add(*canonical(kind, bind(kind, *args, **keywords)), [type]).result

    @contextmanager
    def inside(self, op: Op) -> Iterator[Block]:
        outer, calls, self.block = self.block, self.calls, op.add_block()
        yield self.block
        self.block, self.calls = outer, calls

    def either(self, condition: Arg, sides: Sequence[Callable[[], Sequence[Arg]]]) -> list[Value]:
        op = self.add("prim::If", {"condition": condition}, ())
        for side in sides:
            with self.inside(op) as block:
                block.results = side()
        op.results = [Value(op, type_of(result)) for result in op.blocks[0].results]
        return op.results

    def require(self, condition: Arg, message: str, error: str = "ValueError") -> None:
        def fail() -> Sequence[Arg]:
            self.add("prim::RaiseException", {"msg": message, "cls": f"builtins.{error}"}, ())
            return ()

        if condition is not True:
            self.either(self.number("not", condition), [fail, tuple])

    def number(self, name: str, *args: Arg) -> Arg:
        """Python's function of numbers. Raises `NotImplementedError` if TorchScript's ops do not have it."""
        name, types = name.removeprefix("_").removeprefix("sym_"), [type_of(arg).name for arg in args]
        if name == "pos" or (types == [name.replace("trunc", "int")]):
            return args[0]
        if name == "not" and (test := getattr(args[0], "op", None)) and test.kind in _OPPOSITES:
            return self.op(_OPPOSITES[test.kind], *test.args.values(), type=BOOL)
        if name == "ite":
            return self.either(args[0], [lambda: args[1:2], lambda: args[2:]])[0]
        if name == "pow" and types == ["int", "int"]:
            return self.op("aten::pow.int_to_int", *args, type=INT)
        if name in ("min", "max") and len(args) > 2:
            return self.number(name, args[0], self.number(name, *args[1:]))
        for schema in overloads_of(_ON_NUMBERS[name]) if name in _ON_NUMBERS else ():
            kind = f"{schema.name}.{schema.overload_name}".removesuffix(".")
            if [str(formal.type) for formal in arguments_of(kind)] == types:
                result = self.op(kind, *args, type=Type(str(schema.returns[0].type)))
                return self.number("int", result) if name == "round" else result
        raise NotImplementedError(f"{name} of {' and '.join(types)}")

    def formula(self, text: str, size: Callable[[str], Arg]) -> Arg:
        """A condition or a size as `TakenSizes` writes it."""

        def value(node: ast.expr) -> Arg:
            match node:
                case ast.Name(name):
                    return size(name)
                case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                    return -number
                case ast.UnaryOp(op, operand):
                    return self.number(_OF_SYNTAX[type(op)], value(operand))
                case ast.BinOp(left, operator, right):
                    return self.number(_OF_SYNTAX[type(operator)], value(left), value(right))
                case ast.Compare(left, [test], [right]):
                    return self.number(_OF_SYNTAX[type(test)], value(left), value(right))
                case ast.Compare(left, [test, *tests], [right, *rest]):
                    return value(
                        ast.BoolOp(ast.And(), [ast.Compare(left, [test], [right]), ast.Compare(right, tests, rest)])
                    )
                case ast.BoolOp(joint, [first, *rest]):
                    others = rest[0] if len(rest) == 1 else ast.BoolOp(joint, rest)
                    return self.number(_OF_SYNTAX[type(joint)], value(first), value(others))
                case ast.Call(ast.Name(name), args):
                    return self.number(name, *map(value, args))
            return ast.literal_eval(node)

        return value(ast.parse(text, mode="eval").body)
