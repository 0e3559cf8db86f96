"""A method's ops as Python statements, one each."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Container, Sequence

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.draft import Draft, Purity
from unjit.converter.emitter.bodies.expressions import Expressions, constructor_call
from unjit.converter.emitter.bodies.hints import item_name
from unjit.converter.emitter.bodies.unpacking import find_shape_reads, unpack_shape
from unjit.converter.emitter.modules.grouping import container_class
from unjit.converter.emitter.namespace import Namespace
from unjit.converter.emitter.spelling.indexing import find_indexes, tensor_index
from unjit.converter.emitter.spelling.spell import is_builtin
from unjit.passes.analysis.fingerprint import is_numbered
from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Value
from unjit.passes.ir.traits import base_of, is_size_query, reshapes_in_place, written_arguments
from unjit.passes.ir.types import ANY, BOOL
from unjit.passes.pythonic.control import BREAK, CONTINUE, RETURN, ends, jumps_of

_AUGMENTED = {
    "add_": ast.Add,
    "sub_": ast.Sub,
    "mul_": ast.Mult,
    "div_": ast.Div,
    "__iand__": ast.BitAnd,
    "__ior__": ast.BitOr,
}


def draft(method: Method, namespace: Namespace, effectful: set[Op], optional: Container[Module] = ()) -> Draft:
    writer = _Writer(method, namespace, effectful, optional)
    for keyword, param in zip(method.keywords, method.body.params, strict=True):
        writer.draft.params.append(identifier := writer.variable(param).id)
        writer.draft.variables[identifier].is_parameter = True
        if _is_public(method):
            writer.draft.variables[identifier].name = keyword
    writer.draft.body = writer.block(method.body)
    return writer.draft


def _is_public(method: Method) -> bool:
    return not isinstance(method.owner, Module) or method.owner.parent is None or bool(method.defaults)


class _Writer(Expressions):
    def __init__(self, method: Method, namespace: Namespace, effectful: set[Op], optional: Container[Module]) -> None:
        super().__init__(method, namespace, optional)
        self.effectful = effectful
        self.loops: list[tuple[Op, str | None]] = []  # with the variable that holds its condition
        self.shapes_change = _reshapes(method, effectful)

    def block(self, block: Block) -> list[ast.stmt]:
        ops = block.ops
        indexes = find_indexes(ops, self.effectful if self.shapes_change else set())
        self.indexes |= indexes
        skipped = {step for last, index in indexes.items() for step in index.ops if step is not last}
        skipped |= {view for op in ops if (view := self.written_view(op))}
        shapes = {} if self.shapes_change else find_shape_reads(ops)
        body: list[ast.stmt] = []
        for op in ops:
            if op in shapes:
                statements = [unpack_shape(shapes[op], self)]
                skipped.update(shapes[op])
            elif op in skipped or op.kind == "prim::Uninitialized":
                continue
            else:
                statements = self.statements(op)
            for statement in statements:
                self.draft.purity.setdefault(statement, self.purity(op))
            body += statements
        return body

    def purity(self, op: Op) -> Purity:
        if op in self.effectful:
            return Purity.WRITES
        is_fixed = (is_size_query(op.kind) or op.kind in ("prim::device", "prim::dtype")) and not self.shapes_change
        is_number = (
            not op.blocks
            and not op.callee
            and op.kind != "prim::GetAttr"
            and not any(o.type.is_mutable for o in op.operands)
        )
        return Purity.FREE if is_fixed or is_number or op.kind.endswith("Construct") else Purity.READS

    def statements(self, op: Op) -> list[ast.stmt]:
        args = op.args
        if op.blocks or op.kind in (RETURN, BREAK, CONTINUE, "prim::RaiseException"):
            return self.control(op)
        if op.kind == "prim::SetAttr":
            attribute = args["attribute"]
            return [
                syntax.assign_attribute(
                    self.module(attribute.owner), attribute.name, self.to_store(attribute, args["value"])
                )
            ]
        if op.kind == "prim::SetField":
            return [syntax.assign_attribute(self.express(args["self"]), args["name"], self.express(args["value"]))]
        if op.kind == "prim::Unpack":
            return [syntax.assign(syntax.tuple_of(map(self.variable, op.results)), self.express(args["self"]))]
        if op.kind == "prim::CreateObject" and constructor_call(op.result):
            return []
        if statement := self.write_in_place(op):
            return [statement]
        results, python = op.results, self.expression(op)
        if isinstance(python, ast.stmt) or (is_builtin(op) and _returns_its_list(op)):
            self.share(op)
            return [python if isinstance(python, ast.stmt) else ast.Expr(python)]
        if op.kind == "prim::Call" and op.callee.name == "__init__" and constructor_call(op.operands[0]) is op:
            results = [value for value in op.operands[:1] if isinstance(value, Value)]
        if not any(result.users for result in results):
            return [ast.Expr(python)]
        targets: list[ast.expr] = [self.variable(result) for result in results]
        if op.kind == "prim::CallLayer" and len(targets) == 3:  # an LSTM
            targets[1:] = [syntax.tuple_of(targets[1:])]
        return [syntax.assign(syntax.one_or_tuple(targets), python)]

    def to_store(self, attribute: Attribute, value: Arg) -> ast.expr:
        """A parameter takes only a `Parameter`, and any other attribute that got one would become a parameter."""
        if attribute.role == "parameter":
            return syntax.call("nn.Parameter", self.express(value))
        source = (
            value.op.args["attribute"]
            if isinstance(value, Value) and value.op and value.comes_from("prim::GetAttr")
            else value
        )
        is_parameter = isinstance(source, Attribute) and source.role == "parameter"
        return syntax.subscript(self.express(value), ast.Constant(...)) if is_parameter else self.express(value)

    def share(self, op: Op) -> None:
        """The op's result is the object that it changed."""
        for result in op.results:
            self.same_object[result] = op.args[written_arguments(op.kind)[0]]

    def written_view(self, op: Op) -> Op | None:
        """The index expression that this op assigns to, as in `x[0] = y`."""
        if op.kind not in ("aten::copy_", "aten::fill_.Scalar", "aten::fill_.Tensor") or op.result.users:
            return None
        view = op.args["self"]
        is_own = isinstance(view, Value) and view.only_user is op and view.op in self.indexes
        return view.op if is_own and view.op.block is op.block and not self.shapes_change else None

    def write_in_place(self, op: Op) -> ast.stmt | None:
        args = op.args
        if view := self.written_view(op):
            return syntax.assign(
                self.indexes[view].express(self.express), self.express(args.get("src", args.get("value")))
            )
        is_put = op.kind in ("aten::index_put_", "aten::index_put_.hacked_twin")
        if is_put and args["accumulate"] is False and type(args["indices"]) is tuple:
            target = syntax.subscript(self.express(args["self"]), tensor_index(args["indices"], self.express))
            self.share(op)
            return syntax.assign(target, self.express(args["values"]))
        operator, tensor = _AUGMENTED.get(base_of(op.kind).removeprefix("aten::")), args.get("self")
        if not operator or is_builtin(op) or not isinstance(tensor, Value) or list(args.values())[2:] not in ([], [1]):
            return None
        target = self.express(tensor)
        if not isinstance(target, ast.Name) or not (op.result.users or tensor.use_count > 1):
            return None
        self.share(op)
        return ast.AugAssign(target, operator(), self.express(args["other"]))

    # Control flow

    def copies(self, targets: Sequence[Value], sources: Sequence[Arg]) -> list[ast.stmt]:
        every = zip(map(self.variable, targets), map(self.express, sources), strict=True)
        pairs = [(left, right) for left, right in every if not syntax.same(left, right)]
        lefts, rights = [left for left, _ in pairs], [right for _, right in pairs]
        if {left.id for left in lefts} & {name.id for right in rights for name in syntax.names_in(right)}:
            copies = [syntax.assign(syntax.one_or_tuple(lefts), syntax.one_or_tuple(rights))]
        else:
            copies = list(map(syntax.assign, lefts, rights))
        self.draft.purity |= dict.fromkeys(copies, Purity.FREE)
        return list(copies)

    def branch(self, op: Op, block: Block) -> list[ast.stmt]:
        return [*self.block(block), *([] if ends(block) else self.copies(op.results, block.results))]

    def control(self, op: Op) -> list[ast.stmt]:
        args = op.args
        if op.kind == "prim::If":
            return [ast.If(self.express(args["condition"]), *(self.branch(op, block) for block in op.blocks))]
        if op.kind == "prim::With":
            (target,) = op.blocks[0].params
            item = ast.withitem(self.express(args["context"]), self.variable(target) if target.users else None)
            return [ast.With([item], self.branch(op, op.blocks[0]), lineno=0)]
        if op.kind == "prim::Loop":
            return self.loop(op)
        if op.kind == "prim::RaiseException":
            return [ast.Raise(self.exception(args["msg"], args.get("cls")))]
        if op.kind == RETURN:
            values = [self.express(value) for value in args["values"]]
            return [ast.Return(None if args["values"] in ((), (None,)) else syntax.one_or_tuple(values))]
        loop, flag = self.loops[-1]
        statements = self.copies(loop.results, args["values"])
        if op.kind == BREAK:
            return [*statements, ast.Break()]
        condition = args["condition"]
        if flag:
            # First, if the copies would overwrite it.
            is_carried = isinstance(condition, Value) and condition in loop.blocks[0].params
            statements.insert(
                0 if is_carried else len(statements), syntax.assign(ast.Name(flag), self.express(condition))
            )
        return [*statements, ast.Continue()]

    def exception(self, message: Arg, cls: Arg) -> ast.expr:
        name = cls.removeprefix("builtins.") if isinstance(cls, str) else "RuntimeError"
        known = getattr(builtins, name, None)
        if not (isinstance(known, type) and issubclass(known, Exception)):
            name = "RuntimeError"
        return syntax.call(name, *([] if message == "" else [self.express(message)]))

    def loop(self, op: Op) -> list[ast.stmt]:
        self.draft.has_loops = True
        index, *params = op.blocks[0].params
        for param, result in zip(params, op.results, strict=False):
            param.name = param.name or result.name
            self.ids[result] = self.variable(param).id
        statements = self.copies(op.results, op.args["carried"])
        is_conditional = any(jump.args.get("condition", True) is not True for jump in [op, *jumps_of(op)])
        flag = self.new_variable(BOOL, noun="running") if is_conditional else None
        if flag:
            statements.append(syntax.assign(ast.Name(flag), self.express(op.args["condition"])))
        outer_modules = dict(self.loop_modules)
        header = self.loop_header(op, index, params[len(op.results) :])
        self.loops.append((op, flag))
        body = self.block(op.blocks[0])
        self.loops.pop()
        self.loop_modules = outer_modules
        if header is None:
            return [*statements, ast.While(ast.Name(flag) if flag else syntax.literal(True), body, [])]
        if flag:
            body.insert(0, ast.If(syntax.negated(ast.Name(flag)), [ast.Break()], []))
        return [*statements, ast.For(*header, body, [], lineno=0)]

    def loop_header(self, op: Op, index: Value, items: list[Value]) -> tuple[ast.expr, ast.expr] | None:
        """The target and the iterable of a `for`. None for a `while`."""
        counter = self.variable(index)
        self.draft.variables[counter.id].noun = "ijk"[len(self.loops) % 3]
        if "range" in op.args:
            bounds = op.args["range"]
            return counter, syntax.call("range", *map(self.express, bounds[:2] if bounds[2] == 1 else bounds))
        if op.args["trips"] is not None:
            return counter, syntax.call("range", self.express(op.args["trips"]))
        if "over" not in op.args:
            return (counter, syntax.call("itertools.count")) if index.users else None
        over = op.args["over"]
        if isinstance(over[0], Module):
            targets, sources = self.children(over, op.args["start"], items)
        else:
            targets, sources = [self.variable(item) for item in items], [self.express(source) for source in over]
        strict = syntax.literal(isinstance(over[0], Module))
        source = sources[0] if len(sources) == 1 else syntax.call("zip", *sources, strict=strict)
        if index.users:
            return syntax.tuple_of([counter, syntax.one_or_tuple(targets)]), syntax.call("enumerate", source)
        return syntax.one_or_tuple(targets), source

    def children(
        self, containers: Sequence[Module], start: int, names: list[Value]
    ) -> tuple[list[ast.expr], list[ast.expr]]:
        """The targets and the iterables of a loop over containers. `names` may hold the variable for a child's name."""
        targets: list[ast.expr] = [self.variable(name) for name in names]
        sources = []
        for container in containers:
            source = self.module(container)
            if names or not is_numbered(container) or container.class_name.endswith(".ModuleDict"):
                source = syntax.call(syntax.attribute(source, "named_children" if names else "children"))
            if start and container_class(container) not in ("nn.Sequential", "nn.ModuleList"):
                source = syntax.call("list", source)
            sources.append(syntax.subscript(source, ast.Slice(syntax.literal(start))) if start else source)
        for container in containers:
            child = list(container.children.values())[start]
            self.loop_modules[child] = self.new_variable(ANY, item_name(container.name))
            targets.append(ast.Name(self.loop_modules[child]))
        return targets, sources


def _reshapes(method: Method, effectful: set[Op]) -> bool:
    """Whether it may change a tensor's sizes in place."""
    writers = (op for op in method.walk() if op in effectful)
    return any(
        _reshapes(op.callee, effectful) if op.kind == "prim::Call" else reshapes_in_place(op.kind) for op in writers
    )


def _returns_its_list(op: Op) -> bool:
    return base_of(op.kind) in ("aten::append", "aten::add_")
