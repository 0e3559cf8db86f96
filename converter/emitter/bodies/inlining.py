"""Put values that are used once into the expression that uses them, as far as a line stays easy to read."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.draft import Draft, Purity, targets_of
from unjit.passes.ir.types import DEVICE, TENSOR

_WIDEST = 92  # characters of one statement
_DEEPEST = 3  # operations on tensors, one inside the other
_FARTHEST = 64  # statements that a value is moved across


@dataclass
class _Line:
    statement: ast.stmt
    purity: Purity
    width: int
    own_depth: int  # 1 if the statement's own op works on tensors
    depth: int
    assigned: set[str]


@dataclass
class _Slot:
    """A place in a statement where a variable is read."""

    parent: ast.AST
    field: str
    index: int | None
    name: str
    is_certain: bool  # evaluated whenever the statement is

    def fill(self, value: ast.expr) -> None:
        if self.index is None:
            setattr(self.parent, self.field, value)
        else:
            getattr(self.parent, self.field)[self.index] = value


def inline(draft: Draft) -> None:
    draft.body = _Inliner(draft).body(draft.body)


class _Inliner:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        whole = ast.Module(draft.body, [])
        self.mentions = Counter(name.id for name in syntax.names_in(whole))
        self.remaining = self.mentions.copy()  # in the statement at hand and those after it
        self.bindings = Counter(n.id for s in ast.walk(whole) if isinstance(s, ast.stmt) for n in targets_of(s))

    def body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        lines: list[_Line | None] = []
        defined: dict[str, int] = {}
        for statement in statements:
            purity = self.draft.purity.get(statement, Purity.READS)
            mentioned = [name.id for name in syntax.names_in(statement)]
            for inner in syntax.bodies(statement):
                self.remaining.update(name.id for each in inner for name in syntax.names_in(each))
                inner[:] = self.body(inner)
            statement = self.as_expression(statement, lines, defined)
            line = self.line(statement, purity)
            for slot in reversed(list(_slots(statement))):
                place = defined.get(slot.name)
                if place is None or len(lines) - place > _FARTHEST or not (source := lines[place]):
                    continue
                if self.accepts(line, slot, source, lines[place + 1 :]):
                    self.move(source, line, slot)
                    lines[place] = None
            if name := self.single_definition(statement):
                defined[name] = len(lines)
            lines.append(line)
            self.remaining.subtract(mentioned)
        kept: list[ast.stmt] = []
        for statement in (line.statement for line in lines if line):
            kept.append(statement)
            self.merge_update(kept)
        return kept

    def merge_update(self, statements: list[ast.stmt]) -> None:
        """`part = x[i]; part += y; x[i] = part` is `x[i] += y`."""
        match statements[-3:]:
            case [
                ast.Assign([ast.Name(first)], ast.Subscript() as read),
                ast.AugAssign(ast.Name(second), operator, amount),
                ast.Assign([ast.Subscript() as written], ast.Name(third)),
            ] if first == second == third and self.mentions[first] == 3 and syntax.same(read, written):
                statements[-3:] = [ast.AugAssign(written, operator, amount)]

    def line(self, statement: ast.stmt, purity: Purity) -> _Line:
        head = next((getattr(statement, f) for f in ("test", "iter", "value") if getattr(statement, f, None)), None)
        names = [name.id for name in syntax.names_in(head)] if head else []
        width = len(ast.unparse(head)) + sum(self.name_width(name) - len(name) for name in names) if head else 0
        assigned = {name.id for name in targets_of(statement)}
        is_work = isinstance(head, (ast.Call, ast.BinOp)) and any(self.is_tensor(name) for name in assigned or names)
        return _Line(statement, purity, width, int(is_work), int(is_work), assigned)

    def name_width(self, name: str) -> int:
        return len(self.draft.variables[name].name or "value") if name in self.draft.variables else len(name)

    def is_tensor(self, name: str) -> bool:
        return name in self.draft.variables and self.draft.variables[name].type == TENSOR

    def single_definition(self, statement: ast.stmt) -> str | None:
        """The variable that the statement assigns, if nothing else does and it is read once."""
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        is_single = isinstance(target, ast.Name) and self.mentions[target.id] == 2 and self.bindings[target.id] == 1
        return target.id if is_single and isinstance(target, ast.Name) else None

    def accepts(self, line: _Line, slot: _Slot, source: _Line, crossed: list[_Line | None]) -> bool:
        assert isinstance(source.statement, ast.Assign)
        value = source.statement.value
        if not slot.is_certain and source.purity > Purity.FREE:
            return False
        read = {name.id for name in syntax.names_in(value)}
        if any(other and (other.purity + source.purity > Purity.WRITES or other.assigned & read) for other in crossed):
            return False
        is_size = not self.draft.variables[slot.name].type.is_mutable and self.draft.variables[slot.name].type != DEVICE
        is_far = any(other and (other.depth or isinstance(other.statement, ast.For)) for other in crossed)
        if is_size and is_far and any(self.is_tensor(name) and not self.remaining[name] for name in read):
            return False  # it would keep a tensor alive only to ask for its size
        if isinstance(slot.parent, ast.FormattedValue) and any(c in ast.unparse(value) for c in "'\"{\\"):
            return False
        if slot.parent is line.statement and slot.field == "value" and not isinstance(slot.parent, ast.AugAssign):
            return (
                not isinstance(slot.parent, ast.Assign)
                or not isinstance(slot.parent.targets[0], ast.Subscript)
                or line.width + source.width < _WIDEST
            )
        name = self.draft.variables[slot.name].name
        successors = {self.draft.variables[other].name for other in line.assigned if other in self.draft.variables}
        is_trivial = isinstance(value, (ast.Name, ast.Attribute))
        if name and not is_trivial and name not in successors:
            return False
        if isinstance(value, ast.JoinedStr) or isinstance(slot.parent, ast.FormattedValue):
            return source.depth == 0  # a message is long anyway
        is_deep = self.is_tensor(slot.name) and source.depth + line.own_depth > _DEEPEST
        return not is_deep and line.width + source.width - self.name_width(slot.name) <= _WIDEST

    def move(self, source: _Line, line: _Line, slot: _Slot) -> None:
        assert isinstance(source.statement, ast.Assign)
        value = source.statement.value
        is_test = isinstance(slot.parent, ast.Call) and ast.unparse(slot.parent.func) in ("any", "all")
        if (
            is_test
            and isinstance(value, ast.ListComp)
            and not any(isinstance(n, ast.Call) for n in ast.walk(value.elt))
        ):
            value = ast.GeneratorExp(value.elt, value.generators)
        slot.fill(value)
        line.width += source.width - self.name_width(slot.name)
        line.depth = max(line.depth, source.depth + line.own_depth)
        line.purity = max(line.purity, source.purity)
        if slot.parent is line.statement and isinstance(line.statement, ast.Assign) and len(line.assigned) == 1:
            target = self.draft.variables.get(next(iter(line.assigned)))
            moved = self.draft.variables[slot.name]
            if target:
                target.name, target.noun = target.name or moved.name, target.noun or moved.noun

    def unpack_in_header(self, loop: ast.For) -> None:
        match loop:
            case ast.For(ast.Name(item), _, [ast.Assign([ast.Tuple() as parts], ast.Name(unpacked)), *_]):
                if item == unpacked and self.mentions[item] == 2:
                    loop.target = parts
                    del loop.body[0]

    def as_expression(self, statement: ast.stmt, lines: list[_Line | None], defined: dict[str, int]) -> ast.stmt:
        """A branch that only chooses a value, and a loop that only fills a list, become expressions."""
        if isinstance(statement, ast.If) and (merged := _choice(statement)):
            (target,) = targets_of(merged)
            self.mentions[target.id] -= 1
            self.bindings[target.id] -= 1
            return merged
        if isinstance(statement, ast.For):
            self.unpack_in_header(statement)
        if isinstance(statement, ast.For) and (filled := _comprehension(statement)):
            name, comprehension = filled
            for place in range(len(lines) - 1, max(len(lines) - 4, -1), -1):
                line = lines[place]
                if line and line.assigned == {name} and ast.unparse(line.statement) == f"{name} = []":
                    lines[place] = None
                    defined.pop(name, None)
                    self.mentions[name] -= 1
                    return syntax.assign(ast.Name(name), comprehension)
                if line and any(found.id == name for found in syntax.names_in(line.statement)):
                    break
        return statement


def _choice(branch: ast.If) -> ast.Assign | None:
    if len(branch.body) != 1 or len(branch.orelse) != 1:
        return None
    first, second, test = branch.body[0], branch.orelse[0], branch.test
    if not (
        isinstance(first, ast.Assign) and isinstance(second, ast.Assign) and isinstance(first.targets[0], ast.Name)
    ):
        return None
    if not syntax.same(first.targets[0], second.targets[0]):
        return None
    yes, no = first.value, second.value
    is_boolean = isinstance(yes, (ast.Compare, ast.BoolOp, ast.Call, ast.UnaryOp, ast.Name, ast.Attribute))
    if _is(no, False) and is_boolean:
        return syntax.assign(first.targets[0], _joined(ast.And(), test, yes))
    if _is(yes, True):
        return syntax.assign(first.targets[0], _joined(ast.Or(), test, no))
    if isinstance(yes, (ast.Name, ast.IfExp)) or isinstance(no, (ast.Name, ast.IfExp)):
        return None  # one side will most likely vanish: `if flag: x = f(x)`
    is_short = len(ast.unparse(yes) + ast.unparse(no)) < _WIDEST // 2
    return syntax.assign(first.targets[0], ast.IfExp(test, yes, no)) if is_short else None


def _is(node: ast.expr, value: bool) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def _joined(operator: ast.boolop, first: ast.expr, second: ast.expr) -> ast.expr:
    is_same = isinstance(second, ast.BoolOp) and type(second.op) is type(operator)
    return ast.BoolOp(operator, [first, *(second.values if is_same and isinstance(second, ast.BoolOp) else [second])])


def _comprehension(loop: ast.For) -> tuple[str, ast.expr] | None:
    match loop.body:
        case [ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item])), ast.Continue()]:
            if all(found.id != name for part in (item, loop.iter) for found in syntax.names_in(part)):
                return name, ast.ListComp(item, [ast.comprehension(loop.target, loop.iter, [], 0)])
    return None


def _slots(statement: ast.stmt) -> Iterator[_Slot]:
    """Where the statement's own line reads variables, in the order of evaluation."""
    if isinstance(statement, ast.Assign):
        yield from _slots_in(statement, "value", True)
        if isinstance(statement.targets[0], (ast.Subscript, ast.Attribute)):
            yield from _slots_in(statement, "targets", True)
    elif isinstance(statement, ast.With):
        yield from _slots_in(statement.items[0], "context_expr", True)
    elif not isinstance(statement, ast.While):
        for field in ("test", "iter", "value", "exc", "targets"):
            yield from _slots_in(statement, field, True)


def _slots_in(parent: ast.AST, field: str, is_certain: bool) -> Iterator[_Slot]:
    content = getattr(parent, field, None)
    for index, node in enumerate(content) if isinstance(content, list) else [(None, content)]:
        certain = is_certain and not (isinstance(parent, ast.BoolOp) and index)
        if isinstance(node, ast.Name):
            yield _Slot(parent, field, index, node.id, certain)
        elif isinstance(node, (ast.ListComp, ast.GeneratorExp)):
            yield from _slots_in(node.generators[0], "iter", certain)
        elif isinstance(node, ast.AST):
            for inner in node._fields:
                # The items of a dict are evaluated in turn with its keys, which is not the order of its fields.
                is_sure = not (isinstance(node, ast.IfExp) and inner != "test") and not (
                    isinstance(node, ast.Dict) and inner == "keys"
                )
                yield from _slots_in(node, inner, certain and is_sure)
