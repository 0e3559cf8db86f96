"""The Python for one op that has a schema: by a row of the tables, else by the schema, else through `torch.ops`."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from unjit.converter.emitter import syntax
from unjit.converter.emitter.spelling.builtins import BUILTINS
from unjit.converter.emitter.spelling.table import IGNORED, METHODS, SPELLINGS, Spelling
from unjit.passes.ir import Arg, Method, Op, builtins, identity, is_literal
from unjit.passes.ir.schemas import arguments_of, defaults_of, overloads_of
from unjit.passes.ir.traits import base_of

Express = Callable[[Arg], ast.expr]

_NO_DEFAULT = inspect.Parameter.empty
_SUBMODULES = ("linalg", "fft", "special")
# Argument values that a trace records explicitly, and that every function assumes by default.
_IMPLIED = {"layout": (torch.strided, None), "pin_memory": (False, None), "memory_format": (None,)}


def spell(op: Op, express: Express) -> ast.expr | ast.stmt:
    """`express` gives the Python for a value, an attribute or a literal."""
    speller = _Speller(op, express)
    if spelling := spelling_of(op):
        return speller.fill(spelling.code)
    return speller.by_schema() or speller.by_dispatcher()


def spelling_of(op: Op) -> Spelling | None:
    """The first row that applies."""
    rows = BUILTINS.get(op.kind, BUILTINS.get(base_of(op.kind), [])) if is_builtin(op) else SPELLINGS.get(op.kind, [])
    return next((row for row in rows if _meets(op, row) and len(row.gives or op.results) == len(op.results)), None)


def drop_unspelled_results(method: Method) -> None:
    """Drop the results that nothing reads, where a public function gives only the others."""
    for op in method.walk():
        read = {index for index, result in enumerate(op.results) if result.users}
        for row in SPELLINGS.get(op.kind, ()):
            if row.gives and read.issubset(row.gives) and _meets(op, row):
                op.results = [op.results[index] for index in row.gives]
                break


def is_builtin(op: Op) -> bool:
    """Whether the op is one of Python's own, and not a function of tensors that has the same name."""
    return op.kind not in SPELLINGS and builtins.is_builtin(op.kind)


def _names(op: Op) -> dict[str, str]:
    """The arguments by what a row may call them. A built-in's names would clash with Python's."""
    by_position = {f"_{index}": name for index, name in enumerate(op.args)}
    return by_position if is_builtin(op) else by_position | {name: name for name in op.args}


def _meets(op: Op, row: Spelling) -> bool:
    names, used = _names(op), _names_in(row.code)
    if any(name[0] == "_" and name[1:].isdigit() and name not in names for name in used):
        return False
    for key, wanted in row.when.items():
        arg = op.args[names[key]]
        if not (wanted(arg) if callable(wanted) else identity(arg) == identity(wanted)):
            return False
    covered = {names.get(name) for name in (*used, *row.when)}
    return "...)" in row.code or all(name in covered or _is_implied(op, name) for name in op.args)


def _is_implied(op: Op, name: str) -> bool:
    arg = op.args[name]
    return (
        name in IGNORED or arg in _IMPLIED.get(name, ()) or is_default(arg, defaults_of(op.kind).get(name, _NO_DEFAULT))
    )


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
    """How a person calls the function: required arguments by position, others by name unless at their default."""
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
def _names_in(code: str) -> frozenset[str]:
    return frozenset(node.id for node in syntax.names_in(ast.parse(code)))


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
        self.names = _names(op)

    def argument(self, name: str) -> ast.expr:
        """Lists of sizes become tuples, or one number where the schema takes that for all axes."""
        arg, formal = self.op.args[name], self.formal.get(name)
        if type(arg) is not tuple or is_builtin(self.op) or not formal or "Tensor" in str(formal.type):
            return self.express(arg)
        if "tensor" in self.op.kind and name in ("data", "t"):
            return self.express(arg)
        axes = formal.N  # type: ignore[attr-defined]
        if arg and len(arg) == axes and len(set(map(identity, arg))) == 1 and (is_literal(arg) or len(arg) == 1):
            return self.express(arg[0])
        return syntax.tuple_of(map(self.express, arg))

    # By a row

    def fill(self, code: str) -> ast.expr | ast.stmt:
        if self.op.kind == "aten::format":
            return self.formatted(*self.op.args.values())
        if self.op.kind == "aten::percentFormat" and len(items := self.op.args["rest"]) == 1:  # it may be a tuple
            return ast.BinOp(self.express(self.op.args["self"]), ast.Mod(), self.express(items[0]))
        if self.op.kind == "aten::__not__":
            return syntax.negated(self.express(self.op.args["self"]))
        statement: ast.stmt = self.visit(ast.parse(code).body[0])
        return statement.value if isinstance(statement, ast.Expr) else statement

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.argument(self.names[node.id]) if node.id in self.names else node

    def visit_Starred(self, node: ast.Starred) -> Any:
        assert isinstance(node.value, ast.Name)
        arg = self.op.args[name := self.names[node.value.id]]
        if type(arg) is tuple and (arg or name == "rest"):
            return [self.express(item) for item in arg]
        is_sizes = "Tensor" not in str(self.formal[name].type)
        return self.argument(name) if is_sizes else ast.Starred(self.express(arg), ast.Load())

    def visit_Slice(self, node: ast.Slice) -> ast.Slice:
        if node.lower is None:
            return node
        _, start, end, step = self.op.args.values()
        bounds = (None if bound is None else self.express(bound) for bound in (start, end, None if step == 1 else step))
        return ast.Slice(*bounds)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        defaults = _python_defaults(ast.unparse(node.func))
        node.keywords = [keyword for keyword in node.keywords if not self.can_omit(keyword, defaults)]
        if node.args and isinstance(last := node.args[-1], ast.Constant) and last.value is ...:
            first = int(any(name.id == "_0" for name in syntax.names_in(node)))
            further = list(self.op.args)[first:]
            while further and _is_implied(self.op, further[-1]):
                further.pop()
            node.args[-1:] = [ast.Name(f"_{first + index}") for index in range(len(further))]
        return self.generic_visit(node)

    def can_omit(self, keyword: ast.keyword, defaults: dict[str, Any]) -> bool:
        if isinstance(keyword.value, ast.Constant):
            return is_default(keyword.value.value, defaults.get(keyword.arg or "", _NO_DEFAULT))
        if not isinstance(keyword.value, ast.Name):
            return False
        name = self.names[keyword.value.id]
        if keyword.arg in defaults:
            return is_default(self.op.args[name], defaults[keyword.arg])
        return _is_implied(self.op, name)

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
        if namespace != "aten" or is_builtin(self.op) or "rest" in self.op.args or outputs not in ([], ["out"]):
            return None
        if len(self.op.results) > 1 and any(result.type.name == "list" for result in self.op.results):
            return None  # the public function gives a tuple in its place
        if any(str(getattr(arg, "type", "")) == "list[Optional[Tensor]]" for arg in self.op.args.values()):
            return None  # the public function takes no None among its indices
        names = list(self.op.args)
        has_self = "self" in self.formal and str(self.formal["self"].type) == "Tensor" and not outputs
        is_method = has_self and inspect.ismethoddescriptor(getattr(torch.Tensor, name, None))
        function = _function_named(name)
        if is_method and (function is None or name in METHODS or name.endswith("_")):
            names.remove("self")
            return self.call(syntax.attribute(self.argument("self"), name), names)
        return self.call(syntax.name(function), names) if function else None

    def call(self, function: ast.expr, names: list[str]) -> ast.expr | None:
        node = syntax.call(function)
        for name in names:
            formal, arg = self.formal[name], self.op.args[name]
            is_optional = formal.kwarg_only or name in self.defaults
            is_unset = arg is None and name in ("dtype", "device", "generator")
            if is_unset and self.defaults.get(name) is not None:
                return None  # for `randint` this means the default float, and in Python int64
            # The schemas' default for `reduction` is "mean", but that of their Python functions is "none".
            if is_optional and name != "reduction" and (is_unset or _is_implied(self.op, name)):
                continue
            is_flag = isinstance(arg, bool) and str(formal.type) == "bool" and len(node.args) < 3 and name == names[-1]
            if is_optional or is_flag or node.keywords:
                node.keywords.append(ast.keyword(name, self.argument(name)))
            else:
                node.args.append(self.argument(name))
        return node if all(syntax.is_identifier(keyword.arg or "") for keyword in node.keywords) else None

    def by_dispatcher(self) -> ast.expr:
        name, _, overload = self.op.kind.partition(".")
        function = syntax.name("torch.ops")
        namespace, _, base = name.partition("::")
        if not overload and len(overloads_of(name)) > 1:
            overload = "default"  # or torch would choose one by the arguments
        for part in filter(None, (namespace, base, overload)):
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


@cache
def _function_named(name: str) -> str | None:
    """A public function that takes the schema's arguments as they are: one that is written in C."""
    prefix, _, rest = name.partition("_")
    candidates = [(f"F.{name}", F, name), (f"torch.{name}", torch, name)]
    if prefix in _SUBMODULES:
        candidates.insert(0, (f"torch.{prefix}.{rest}", getattr(torch, prefix), rest))
    return next((text for text, package, key in candidates if inspect.isbuiltin(getattr(package, key, None))), None)
