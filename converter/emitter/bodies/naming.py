"""Name the variables. Values that are never alive together may share a name, as in `x = self.conv(x)`."""

from __future__ import annotations

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterator

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.draft import Draft, Variable, targets_of
from unjit.passes.ir.types import ANY, INT, TENSOR, Type

_GENERAL = re.compile(r"(x|y|z|h|out|output|hidden|hidden_states|feat|features)\d*")
_TELLING = ("query", "key", "value", "mask", "attn_mask", "hidden", "cell")
_AVOIDED = {*vars(builtins), "l", "O", "I", "_"}


def name_variables(draft: Draft) -> list[str]:
    """Renames in place, and returns the names of the parameters."""
    namer = _Namer(draft)
    names = namer.choose()
    for node in syntax.names_in(ast.Module(draft.body, [])):
        if node.id in draft.variables:
            node.id = names[namer.root(node.id)]
    named: dict[str, Variable] = {}
    for identifier, name in names.items():  # the author may have used one name for several types
        variable = draft.variables[identifier]
        named[name] = variable if named.get(name, variable).type == variable.type else Variable(ANY)
    draft.variables = named
    return [names[namer.root(param)] for param in draft.params]


def _read_by(statement: ast.stmt) -> list[str]:
    """The variables that the statement's own line reads."""
    bound = () if isinstance(statement, ast.AugAssign) else targets_of(statement)
    return [
        name.id
        for node in _own_line(statement)
        for name in syntax.names_in(node)
        if name.id[0] == "%" and name not in bound
    ]


class _Namer:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.rivals: defaultdict[str, set[str]] = defaultdict(set)  # variables that are alive together
        self.copies: dict[tuple[str, str], None] = {}
        self.follows: dict[str, str] = {}  # the first tensor that a variable is computed from
        self.becomes: dict[str, str] = {}  # the variable that is computed from its last use
        self.read: set[str] = set()
        self.merged: dict[str, str] = {}
        alive = self.alive_before(draft.body, set(), (set(), set()))
        self.define(draft.params, alive)
        for target, source in reversed(self.copies):
            self.merge(self.root(target), self.root(source))

    def alive_before(self, body: list[ast.stmt], alive: set[str], loop: tuple[set[str], set[str]]) -> set[str]:
        """`loop` is what is alive after a `break` and after a `continue`."""
        alive = set(alive)
        for statement in reversed(body):
            read = _read_by(statement)
            targets = [name.id for name in targets_of(statement) if name.id[0] == "%"]
            if isinstance(statement, (ast.Return, ast.Raise)):
                alive = set()
            elif isinstance(statement, (ast.Break, ast.Continue)):
                alive = set(loop[isinstance(statement, ast.Continue)])
            elif isinstance(statement, (ast.For, ast.While)):
                head = alive | set(read if isinstance(statement, ast.While) else ())
                for _ in range(2):  # the second time, with what the next round needs
                    inside = self.alive_before(statement.body, head, (alive, head))
                    self.define(targets, inside)
                    head = head | inside - set(targets)
                alive = head
            elif isinstance(statement, (ast.If, ast.With)):
                alive = set().union(*(self.alive_before(inner, alive, loop) for inner in syntax.bodies(statement)))
            self.note(statement, targets, read, alive)
            alive.difference_update(targets)
            alive.update(read)
        return alive

    def note(self, statement: ast.stmt, targets: list[str], read: list[str], alive: set[str]) -> None:
        self.read.update(read)
        pairs = _copied(statement)
        self.copies |= dict.fromkeys(pairs)
        if not isinstance(statement, (ast.For, ast.AugAssign)):
            sources = dict(pairs)
            for target in targets:  # a copy may share the variable of its original
                self.define([target], {*targets, *(name for name in alive if name != sources.get(target))})
        for node in (node for part in _own_line(statement) for node in ast.walk(part)) if self.draft.has_loops else ():
            if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
                local = [name.id for name in syntax.names_in(node.generators[0].target)]
                self.define(local, {name for name in read if name not in local} | alive)
                read[:] = [name for name in read if name not in local]
        tensors = (name for name in read if self.draft.variables[name].type == TENSOR)
        if targets and (source := min(tensors, key=lambda name: name in alive, default=None)):
            self.follows[targets[0]] = source
            if len(targets) == 1 and source not in alive:
                self.becomes[source] = targets[0]

    def define(self, targets: list[str], alive: set[str]) -> None:
        for target in targets:
            for other in (*alive, *targets):
                if other != target:
                    self.rivals[target].add(other)
                    self.rivals[other].add(target)

    def root(self, name: str) -> str:
        while name in self.merged:
            name = self.merged[name]
        return name

    def merge(self, first: str, second: str) -> None:
        """Let a copy and its original be one variable."""
        one, other = self.draft.variables[first], self.draft.variables[second]
        if first == second or first in map(self.root, self.rivals[second]):
            return
        if one.name and other.name and one.name != other.name and (other.is_parameter or one.is_parameter):
            return  # `identity = x` is what the author wrote
        if other.is_parameter:
            first, second, one, other = second, first, other, one
        self.merged[second] = first
        self.rivals[first] |= self.rivals[second]
        one.name, one.noun = one.name or other.name, one.noun or other.noun
        if second in self.read:
            self.read.add(first)

    def choose(self) -> dict[str, str]:
        draft = self.draft
        mentioned = [name.id for name in _in_order(draft.body)]
        reserved = {name for name in mentioned if name[0] != "%"} | {"self"}
        order = dict.fromkeys(self.root(name) for name in (*draft.params, *mentioned) if name[0] == "%")
        authors = {variable.name for name in order if (variable := draft.variables[name]).name}
        names: dict[str, str] = {}
        types: dict[str, Type] = {}
        for identifier in order:
            variable = draft.variables[identifier]
            taken = {names.get(self.root(rival)) for rival in self.rivals[identifier]}
            if identifier not in self.read and not variable.is_parameter:
                names[identifier] = "_"
                continue
            for wish in self.wishes(identifier, variable, names, authors):
                is_allowed = wish not in reserved or (
                    wish == "self" and variable.is_parameter and variable.name == wish
                )
                if (
                    wish not in taken
                    and is_allowed
                    and (variable.name or types.get(wish, variable.type) == variable.type)
                ):
                    names[identifier] = wish
                    types.setdefault(wish, variable.type)
                    break
        return names

    def later_name(self, identifier: str) -> str | None:
        """The author's name for what the variable turns into within a few steps."""
        for _ in range(3):
            identifier = self.becomes.get(identifier, identifier)
            if (later := self.draft.variables[self.root(identifier)]).name and later.type == TENSOR:
                return syntax.to_identifier(later.name) if later.name not in _AVOIDED else None
        return None

    def wishes(self, identifier: str, variable: Variable, names: dict[str, str], authors: set[str]) -> Iterator[str]:
        """Names to try, best first."""
        if (
            variable.type == INT
            and _GENERAL.fullmatch(variable.name or "")
            and variable.noun
            and not variable.is_parameter
        ):
            variable.name = None  # a size, named after the parameter of some helper that the trace went through
        stem = syntax.to_identifier(variable.name or variable.noun or ("out" if variable.type == TENSOR else "value"))
        if stem in _AVOIDED and not variable.is_parameter:
            stem = f"{stem}_"
        if variable.name is None and variable.type == TENSOR and not variable.is_parameter:
            earlier = names.get(self.root(self.follows.get(identifier, identifier)), "")
            if variable.noun not in _TELLING:
                yield from filter(None, [self.later_name(identifier), earlier if _GENERAL.fullmatch(earlier) else None])
            if variable.noun is None:
                yield from (name for name in ("out", "x", "y", "z") if name not in authors or name in names.values())
        elif variable.name is None and variable.type == TENSOR:
            yield from ("x", "y", "z")
        if not variable.is_parameter and (bare := stem.rstrip("0123456789")) in authors and len(bare) > 3:
            yield bare  # `torch.jit.save` adds a number to a name that is assigned again
        yield stem
        yield from (f"{stem.rstrip('_')}{'_' * stem[-1].isdigit()}{number}" for number in range(2, 10**6))


def _own_line(statement: ast.stmt) -> list[ast.AST]:
    """The parts of the statement, without the statements inside it."""
    fields = [value for field, value in ast.iter_fields(statement) if field not in ("body", "orelse")]
    return [
        node
        for value in fields
        for node in (value if isinstance(value, list) else [value])
        if isinstance(node, ast.AST)
    ]


def _copied(statement: ast.stmt) -> list[tuple[str, str]]:
    if not isinstance(statement, ast.Assign):
        return []
    target, value = statement.targets[0], statement.value
    both_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
    pairs = zip(target.elts, value.elts, strict=True) if both_tuples else [(target, value)]  # type: ignore[attr-defined]
    return [
        (a.id, b.id)
        for a, b in pairs
        if isinstance(a, ast.Name) and isinstance(b, ast.Name) and b.id[0] == a.id[0] == "%"
    ]


def _in_order(body: list[ast.stmt]) -> Iterator[ast.Name]:
    for statement in body:
        for node in _own_line(statement):
            yield from syntax.names_in(node)
        for inner in syntax.bodies(statement):
            yield from _in_order(inner)
