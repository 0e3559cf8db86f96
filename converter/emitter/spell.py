"""The Python for one op that has a schema: by a row of the tables, else by the schema, else through `torch.ops`."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from converter.emitter import syntax
from converter.emitter.spellings import BUILTINS, IGNORED, METHODS, SPELLINGS, Spelling
from passes.ir import Arg, Op, identity, is_literal
from passes.schemas import arguments_of, defaults_of
from passes.types import FLOAT, INT

Express = Callable[[Arg], ast.expr]

_NO_DEFAULT = inspect.Parameter.empty
_SUBMODULES = ("linalg", "fft", "special")
# What a trace spells out, and every function takes for granted.
_IMPLIED = {"layout": (torch.strided, None), "pin_memory": (False, None), "memory_format": (None,)}


def spell(op: Op, express: Express) -> ast.expr | ast.stmt:
    """`express` gives the Python for a value, an attribute or a literal."""
    speller = _Speller(op, express)
    for spelling in SPELLINGS.get(op.kind, ()):
        if speller.meets(spelling):
            return speller.special() or speller.fill(spelling.code)
    if is_builtin(op):
        return speller.special() or speller.fill(BUILTINS[op.kind.partition(".")[0]])
    return speller.special() or speller.by_schema() or speller.by_dispatcher()


def is_builtin(op: Op) -> bool:
    """Whether the op is one of Python's own, and not a function of tensors that has the same name."""
    arguments = arguments_of(op.kind)
    return op.kind.partition(".")[0] in BUILTINS and not (arguments and str(arguments[0].type) == "Tensor")


def is_default(arg: Arg, default: Any) -> bool:
    """`1.0` counts as a default of `1`, and so does `(1, 1)`."""
    if default is _NO_DEFAULT or not is_literal(arg):
        return False
    if type(arg) is tuple and arg and not isinstance(default, (tuple, list)):
        return all(is_default(item, default) for item in arg)
    if isinstance(default, (tuple, list)):
        return type(arg) is tuple and len(arg) == len(default) and all(map(is_default, arg, default))
    return bool(arg == default) and identity(arg) != identity(-0.0)


def keywords_for(function: Callable[..., Any], args: dict[str, Arg]) -> tuple[list[Arg], dict[str, Arg]]:
    """How a person calls the function: required arguments by position, the others by name unless they are the default."""
    parameters = inspect.signature(function).parameters
    positional: list[Arg] = []
    keywords: dict[str, Arg] = {}
    for name, arg in args.items():
        parameter = parameters.get(name)
        if (
            parameter
            and parameter.default is _NO_DEFAULT
            and parameter.kind is not parameter.KEYWORD_ONLY
            and not keywords
        ):
            positional.append(arg)
        elif not (parameter and is_default(arg, parameter.default)):
            keywords[name] = arg
    return positional, keywords


@cache
def _parsed(code: str) -> tuple[ast.stmt, frozenset[str]]:
    (statement,) = ast.parse(code).body
    return statement, frozenset(node.id for node in syntax.names_in(statement))


@cache
def _python_defaults(function: str) -> dict[str, Any]:
    """The defaults of a function that is written in Python. Those written in C have their schema's."""
    package, _, name = function.rpartition(".")
    found = getattr({"F": F, "torch": torch}.get(package), name, None)
    if not inspect.isfunction(found):
        return {}
    return {p.name: p.default for p in inspect.signature(found).parameters.values() if p.default is not _NO_DEFAULT}


class _Speller(ast.NodeTransformer):
    def __init__(self, op: Op, express: Express) -> None:
        self.op = op
        self.express = express
        self.defaults = defaults_of(op.kind)
        self.formal = {argument.name: argument for argument in arguments_of(op.kind)}
        self.names = {name: name for name in op.args} | {f"_{index}": name for index, name in enumerate(op.args)}

    def is_implied(self, name: str) -> bool:
        arg = self.op.args[name]
        if name == "value" and self.op.kind == "aten::pad" and is_default(arg, 0):
            return True
        return name in IGNORED or is_default(arg, self.defaults.get(name, _NO_DEFAULT)) or arg in _IMPLIED.get(name, ())

    def meets(self, spelling: Spelling) -> bool:
        shown = {self.names.get(name) for name in _parsed(spelling.code)[1]}
        return all(
            identity(arg) == identity(spelling.when[name])
            if name in spelling.when
            else name in shown or self.is_implied(name)
            for name, arg in self.op.args.items()
        )

    def argument(self, name: str) -> ast.expr:
        """Lists of sizes become tuples, or one number where the schema takes that for all axes."""
        arg, formal = self.op.args[name], self.formal.get(name)
        if type(arg) is not tuple or is_builtin(self.op) or not formal or "Tensor" in str(formal.type):
            return self.express(arg)
        if "tensor" in self.op.kind and name in ("data", "t"):
            return self.express(arg)
        if arg and len(arg) == formal.N and len(set(map(identity, arg))) == 1 and (is_literal(arg) or len(arg) == 1):
            return self.express(arg[0])
        return syntax.tuple_of(map(self.express, arg))

    # By a row

    def fill(self, code: str) -> ast.expr | ast.stmt:
        statement: ast.stmt = self.visit(copy.deepcopy(_parsed(code)[0]))
        return statement.value if isinstance(statement, ast.Expr) else statement

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_argument = node.id in self.names and (node.id[0] == "_" or not is_builtin(self.op))
        return self.argument(self.names[node.id]) if is_argument else node

    def visit_Starred(self, node: ast.Starred) -> Any:
        assert isinstance(node.value, ast.Name)
        arg = self.op.args[name := self.names[node.value.id]]
        if type(arg) is tuple and (arg or name == "rest"):
            return [self.express(item) for item in arg]
        is_sizes = "Tensor" not in str(self.formal[name].type)
        return self.argument(name) if is_sizes else ast.Starred(self.express(arg), ast.Load())

    def visit_Slice(self, node: ast.Slice) -> ast.Slice:
        _, start, end, step = self.op.args.values()
        bounds = (None if bound is None else self.express(bound) for bound in (start, end, None if step == 1 else step))
        return ast.Slice(*bounds)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        defaults = _python_defaults(ast.unparse(node.func))
        node.keywords = [keyword for keyword in node.keywords if not self.can_omit(keyword, defaults)]
        if node.args and isinstance(last := node.args[-1], ast.Constant) and last.value is ...:
            further = list(self.op.args)[1:]
            while further and self.is_implied(further[-1]):
                further.pop()
            node.args[-1:] = [ast.Name(f"_{index + 1}") for index in range(len(further))]
        return self.generic_visit(node)

    def can_omit(self, keyword: ast.keyword, defaults: dict[str, Any]) -> bool:
        if isinstance(keyword.value, ast.Constant):
            return is_default(keyword.value.value, defaults.get(keyword.arg or "", _NO_DEFAULT))
        if not isinstance(keyword.value, ast.Name):
            return False
        name = self.names[keyword.value.id]
        if keyword.arg in defaults and name != "value":
            return is_default(self.op.args[name], defaults[keyword.arg])
        return self.is_implied(name)

    def special(self) -> ast.expr | None:
        """Where TorchScript's types and Python's part."""
        op, args = self.op, list(self.op.args.values())
        if op.kind == "aten::pow.int":  # a float, in TorchScript
            return ast.BinOp(syntax.call("float", self.express(args[0])), ast.Pow(), self.express(args[1]))
        if op.kind == "prim::NumToTensor.Scalar" and not _has_type(args[0], INT, int):
            if _has_type(args[0], FLOAT, float):
                return syntax.call("torch.tensor", self.express(args[0]), dtype=syntax.literal(torch.float64))
            return self.by_dispatcher()
        if op.kind == "aten::format":
            return self.formatted(*args)
        if op.kind in ("aten::__and__.bool", "aten::__or__.bool"):
            return ast.BinOp(
                self.express(args[0]), ast.BitAnd() if "and" in op.kind else ast.BitOr(), self.express(args[1])
            )
        if op.kind == "aten::__not__":
            return syntax.negated(self.express(args[0]))
        return None

    def formatted(self, pattern: Arg, items: tuple[Arg, ...]) -> ast.expr:
        """TorchScript knows only `{}`: other braces are text."""
        if isinstance(pattern, str):
            pieces = pattern.split("{}")
            if len(pieces) == len(items) + 1 and pattern.isprintable() and not any(map(is_literal, items)) and items:
                parts: list[ast.expr] = [ast.Constant(pieces[0])]
                for item, piece in zip(items, pieces[1:], strict=True):
                    parts += [ast.FormattedValue(self.express(item), -1), ast.Constant(piece)]
                if not {"\\", '"'} & set(pattern):
                    return ast.JoinedStr(parts)
            pattern = "{}".join(piece.replace("{", "{{").replace("}", "}}") for piece in pieces)
        return syntax.call(syntax.attribute(self.express(pattern), "format"), *map(self.express, items))

    # By the schema

    def by_schema(self) -> ast.expr | None:
        namespace, _, name = self.op.kind.partition(".")[0].partition("::")
        outputs = [key for key, formal in self.formal.items() if formal.is_out]
        if namespace != "aten" or "rest" in self.op.args or outputs not in ([], ["out"]):
            return None
        names = list(self.op.args)
        has_self = "self" in self.formal and str(self.formal["self"].type) == "Tensor" and not outputs
        is_method = has_self and inspect.ismethoddescriptor(getattr(torch.Tensor, name, None))
        function = _function_named(name)
        if is_method and (function is None or name in METHODS or name.endswith("_")):
            names.remove("self")
            return self.call(syntax.attribute(self.argument("self"), name), names)
        return self.call(syntax.name(function), names) if function else None

    def call(self, function: ast.expr, names: list[str]) -> ast.expr:
        node = syntax.call(function)
        for name in names:
            formal, arg = self.formal[name], self.op.args[name]
            if formal.kwarg_only or name in self.defaults:
                if not self.is_implied(name) and not (arg is None and name in ("dtype", "device", "generator")):
                    node.keywords.append(ast.keyword(name, self.argument(name)))
            elif node.keywords or (
                isinstance(arg, bool) and str(formal.type) == "bool" and len(node.args) < 3 and name == names[-1]
            ):
                node.keywords.append(ast.keyword(name, self.argument(name)))
            else:
                node.args.append(self.argument(name))
        return node

    def by_dispatcher(self) -> ast.expr:
        name, _, overload = self.op.kind.partition(".")
        function = syntax.name("torch.ops")
        namespace, _, base = name.partition("::")
        for part in (namespace, base, *([overload] if overload else [])):
            function = syntax.attribute(function, part)
        node = syntax.call(function)
        names = list(self.op.args)
        while names and is_default(self.op.args[names[-1]], self.defaults.get(names[-1], _NO_DEFAULT)):
            names.pop()
        for key in names:
            arg = self.op.args[key]
            if key == "rest":
                node.args += map(self.express, arg)
            elif not self.formal[key].kwarg_only:
                node.args.append(self.express(arg))
            elif not is_default(arg, self.defaults.get(key, _NO_DEFAULT)):
                node.keywords.append(ast.keyword(syntax.to_identifier(key), self.express(arg)))
        return node


def _has_type(arg: Arg, type: Any, python_type: type) -> bool:
    return bool(arg.type == type) if hasattr(arg, "type") else isinstance(arg, python_type)


@cache
def _function_named(name: str) -> str | None:
    """A public function that takes the schema's arguments as they are: one that is written in C."""
    prefix, _, rest = name.partition("_")
    candidates = [(f"F.{name}", F, name), (f"torch.{name}", torch, name)]
    if prefix in _SUBMODULES:
        candidates.insert(0, (f"torch.{prefix}.{rest}", getattr(torch, prefix), rest))
    return next((text for text, package, key in candidates if inspect.isbuiltin(getattr(package, key, None))), None)
