"""The statements of a saved function, as a graph.

TorchScript saves SSA form: each variable has one name, and a function ends in its only `return`. Early exits are
already spelled with flags, which `passes/pythonic/control.py` turns back.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from unjit.converter.sources.torchscript.reading.builder import literal
from unjit.converter.sources.torchscript.reading.expressions import Expressions
from unjit.converter.sources.torchscript.reading.graph import Graph, Symbol
from unjit.converter.sources.torchscript.reading.syntax import CodeError, unmarked
from unjit.converter.sources.torchscript.reading.types import BOOL, INT, ScriptType, unified
from unjit.converter.sources.torchscript.reading.unit import Function

_MADE_UP = re.compile(r"_\d*")
Variables = dict[str, tuple[Symbol, ScriptType]]


def compiled(function: Function) -> Graph:
    compiler = _Compiler(function)
    graph = compiler.graph
    with function.unit.reading(function.package, compiler):
        for argument in function.arguments:
            graph.inputs.append(Symbol(argument.type))
            compiler.define(argument.name, graph.inputs[-1])
        graph.give([compiler.converted(compiler.body(function.tree.body), function.result)])
    return graph


class _Compiler(Expressions):
    def __init__(self, function: Function) -> None:
        super().__init__(function.unit)
        self.lineno = function.tree.lineno
        self._is_constructor = function.tree.name == "__init__"
        self._hidden: dict[str, tuple[Symbol, ScriptType] | None] = {}  # what this block's assignments replaced

    def define(self, name: str, symbol: Symbol, type: ScriptType | None = None) -> None:
        self._hidden.setdefault(name, self.variables.get(name))
        self.variables[name] = symbol, type or symbol.type
        if symbol.name is None and not _MADE_UP.fullmatch(name):
            symbol.name = name

    def body(self, statements: Sequence[ast.stmt]) -> Symbol:
        """Of a function. Returns its result."""
        *others, last = statements or [ast.Pass()]
        if not isinstance(last, ast.Return):
            others.append(last)
        self._statements(others)
        self.lineno = getattr(last, "lineno", self.lineno)
        return self.expression(last.value) if isinstance(last, ast.Return) and last.value else literal(None)

    def _statements(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.lineno = getattr(statement, "lineno", self.lineno)
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                self.define(name, self.expression(value))
            case ast.Assign([ast.Tuple(targets)], value):
                for target, symbol in zip(targets, self._items(value, len(targets)), strict=True):
                    self.define(_name(target), symbol)
            case ast.Assign([ast.Attribute(owner, name)], value):
                self._store(self.expression(owner), unmarked(name), self.expression(value))
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                type = self.unit.type(annotation)
                self.define(name, self.converted(self.expression(value, type), type), type)
            case ast.Expr(ast.Call() as call):
                self.call(call)
            case ast.If():
                self._branch(statement)
            case ast.For(target, ast.Call(ast.Name("range"), [trips])):
                self._loop(statement.body, self.converted(self.expression(trips), INT), None, _name(target))
            case ast.While(ast.Name(flag)):
                self._loop(statement.body, literal(2**63 - 1), flag, "_")
            case ast.With([item]):
                self._with(item, statement.body)
            case ast.FunctionDef(name) if not statement.args.args:
                self.closures[name] = lambda: self._closure(name, statement.body)
            case ast.Pass():
                pass
            case _:
                raise CodeError(f"TorchScript does not save a {_word_for(statement)} statement of this form")

    def _items(self, value: ast.expr, count: int) -> list[Symbol]:
        if isinstance(value, ast.Tuple):
            items = [self.expression(item) for item in value.elts]
        else:
            items = self.call(value) if isinstance(value, ast.Call) else [self.expression(value)]
            items = self.unpacked(items[0], count) if len(items) == 1 else items
        if len(items) != count:
            raise CodeError(f"{len(items)} values are unpacked into {count}")
        return items

    def _store(self, owner: Symbol, name: str, value: Symbol) -> None:
        fields = self.unit.fields(self.declaration_of(owner))
        if name not in fields and not self._is_constructor:
            raise CodeError(f"a {owner.type} has no attribute {name}")
        self.node("prim::SetAttr", [owner, self.converted(value, fields.setdefault(name, value.type))], (), name)

    def _closure(self, name: str, statements: Sequence[ast.stmt]) -> Symbol:
        del self.closures[name]  # it is forked once, right after its definition
        outer, self._hidden = self._hidden, {}
        result = self.body(statements)
        self._leave(outer)
        return result

    def _leave(self, outer: dict[str, tuple[Symbol, ScriptType] | None]) -> Variables:
        """Undo the assignments of a block, and return them."""
        assigned = {name: self.variables.pop(name) for name in self._hidden if name in self.variables}
        self.variables |= {name: before for name, before in self._hidden.items() if before}
        self._hidden = outer
        return assigned

    def _branch(self, statement: ast.If) -> None:
        condition = self.converted(self.expression(statement.test), BOOL)
        blocks, assigned = (Graph(), Graph()), []
        for block, statements in zip(blocks, (statement.body, statement.orelse), strict=True):
            outer, self._hidden = self._hidden, {}
            with self.inside(block):
                self._statements(statements)
            assigned.append(self._leave(outer))
        names = [
            name for name in assigned[0] | assigned[1] if name in self.variables or all(name in x for x in assigned)
        ]
        ends = [[side.get(name) or self.variables[name] for name in names] for side in assigned]
        for block, end in zip(blocks, ends, strict=True):
            block.give([symbol for symbol, _ in end])
        node = self.node("prim::If", [condition], [unified((a[1], b[1])) for a, b in zip(*ends, strict=True)])
        node.blocks = blocks
        for name, result in zip(names, node.outputs, strict=True):
            self.define(name, result)

    def _loop(self, statements: Sequence[ast.stmt], trips: Symbol, flag: str | None, counter: str) -> None:
        """`flag` is the variable that a `while` tests, which nothing else reads."""

        def condition() -> Symbol:
            return self.converted(self.expression(ast.Name(flag)), BOOL) if flag else literal(True)

        first = condition()
        self.variables.pop(flag or "", None)
        names = [name for name in dict.fromkeys(_assigned(statements)) if name in self.variables]
        names.sort(key=list(self.variables).index)
        starts, types = [self.variables[name][0] for name in names], [self.variables[name][1] for name in names]
        outer, self._hidden = self._hidden, {}
        with self.inside(Graph([Symbol(type) for type in (INT, *types)])) as block:
            for name, symbol in zip((counter, *names), block.inputs, strict=True):
                self.define(name, symbol)
            self._statements(statements)
            ends = [self.converted(self.variables[name][0], type) for name, type in zip(names, types, strict=True)]
            block.give([condition(), *ends])
        self._leave(outer)
        node = self.node("prim::Loop", [trips, first, *starts], types)
        node.blocks = (block,)
        for name, result in zip(names, node.outputs, strict=True):
            self.define(name, result)

    def _with(self, item: ast.withitem, statements: Sequence[ast.stmt]) -> None:
        context = self.expression(item.context_expr)
        methods = self.declaration_of(context).methods
        if not {"__enter__", "__exit__"} <= methods.keys():
            raise CodeError(f"a {context.type} cannot be used in a with statement")
        node = self.node("prim::With", [context], ())
        with self.inside(Graph([Symbol(methods["__enter__"].result)])) as block:
            if item.optional_vars:
                self.define(_name(item.optional_vars), block.inputs[0])
            self._statements(statements)
        node.blocks = (block,)


def _word_for(statement: ast.stmt) -> str:
    return type(statement).__name__.lower()


def _name(target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise CodeError(f"{ast.unparse(target)[:80]} is not a variable")
    return target.id


def _assigned(statements: Sequence[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            yield from (each.id for each in getattr(target, "elts", [target]) if isinstance(each, ast.Name))
        elif not isinstance(statement, ast.FunctionDef):
            yield from _assigned([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())])
