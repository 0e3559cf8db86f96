"""A method's ops as Python statements, one each, whose variables are numbered and not yet named."""

from __future__ import annotations

import ast
import builtins
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from converter.emitter import syntax
from converter.emitter.control import BREAK, CONTINUE, RETURN, ends, jumps_of
from converter.emitter.fingerprint import called_module, path_between
from converter.emitter.hints import item_name, name_by_use, noun_for
from converter.emitter.indexing import Index, find_indexes, tensor_index
from converter.emitter.namespace import Namespace
from converter.emitter.spell import is_builtin, is_default, keywords_for, spell
from passes.ir import Arg, Attribute, Block, Method, Module, Op, Value
from passes.traits import reshapes_in_place, written_arguments
from passes.types import ANY, BOOL, Class, Type

_AUGMENTED = {
    "add_": ast.Add,
    "sub_": ast.Sub,
    "mul_": ast.Mult,
    "div_": ast.Div,
    "__iand__": ast.BitAnd,
    "__ior__": ast.BitOr,
}
_METADATA = (
    "aten::size.int",
    "aten::size",
    "aten::dim",
    "aten::numel",
    "aten::len.Tensor",
    "prim::device",
    "prim::dtype",
)


class Purity(IntEnum):
    """What a statement may be moved across."""

    FREE = 0  # depends on nothing that can change
    READS = 1
    WRITES = 2  # or is random, or raises


@dataclass
class Variable:
    type: Type
    name: str | None = None  # the author's
    noun: str | None = None  # what it might be called otherwise
    is_parameter: bool = False


@dataclass
class Draft:
    """A function's body on its way to being printed. A variable's id starts with `%`."""

    params: list[str] = field(default_factory=list)
    body: list[ast.stmt] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    purity: dict[ast.stmt, Purity] = field(default_factory=dict)


def member(owner: ast.expr, top: Module, module: Module) -> ast.expr:
    """`module`, reached from the expression for `top`."""
    for step in path_between(top, module):
        if isinstance(step, int) or top.class_name.endswith("container.ModuleDict"):
            owner = syntax.subscript(owner, syntax.literal(step))
        else:
            owner = syntax.attribute(owner, step)
        top = top.children[str(step)]
    return owner


def stored(owner: ast.expr, attribute: Attribute) -> ast.expr:
    if attribute.owner.class_name.endswith("container.ParameterList") and attribute.name.isdigit():
        return syntax.subscript(owner, syntax.literal(int(attribute.name)))
    return syntax.attribute(owner, attribute.name)


def draft(method: Method, namespace: Namespace, effectful: set[Op], optional: Container[Module] = ()) -> Draft:
    """`optional` are the children that some instances of the class lack."""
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


class _Writer:
    def __init__(self, method: Method, namespace: Namespace, effectful: set[Op], optional: Container[Module]) -> None:
        self.method = method
        self.namespace = namespace
        self.effectful = effectful
        self.optional = optional
        self.draft = Draft()
        self.ids: dict[Value, str] = {}
        self.loop_modules: dict[Module, str] = {}
        self.loops: list[tuple[Op, str | None]] = []  # with the variable that holds its condition
        self.indexes: dict[Op, Index] = {}
        self.shapes_change = _reshapes(method, effectful)

    def new_variable(self, type: Type, name: str | None = None, noun: str | None = None) -> str:
        identifier = f"%{len(self.draft.variables)}"
        self.draft.variables[identifier] = Variable(type, name, noun)
        return identifier

    def variable(self, value: Value) -> ast.Name:
        if value not in self.ids:
            self.ids[value] = self.new_variable(value.type, value.name, name_by_use(value) or noun_for(value))
        return ast.Name(self.ids[value])

    def module(self, module: Module) -> ast.expr:
        top = module
        while top is not self.method.owner and top not in self.loop_modules and top.parent:
            top = top.parent
        return member(ast.Name(self.loop_modules.get(top, "self")), top, module)

    def express(self, arg: Arg) -> ast.expr:
        if isinstance(arg, Value):
            return syntax.literal(None) if arg.comes_from("prim::Uninitialized") else self.variable(arg)
        if isinstance(arg, Attribute):
            return stored(self.module(arg.owner), arg)
        if isinstance(arg, Module):
            return self.module(arg)
        return syntax.list_of(map(self.express, arg)) if type(arg) is tuple else self.namespace.value(arg)

    def express_tuples(self, arg: Arg) -> ast.expr:
        return syntax.tuple_of(map(self.express_tuples, arg)) if type(arg) is tuple else self.express(arg)

    def block(self, block: Block) -> list[ast.stmt]:
        ops = block.ops
        indexes = find_indexes(ops, self.effectful if self.shapes_change else set())
        self.indexes |= indexes
        skipped = {step for last, index in indexes.items() for step in index.ops if step is not last}
        skipped |= {view for op in ops if (view := self.written_view(op))}
        shapes = {} if self.shapes_change else _shape_reads(ops)
        body: list[ast.stmt] = []
        for op in ops:
            if op in shapes:
                statements = self.shape(shapes[op])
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
        is_fixed = op.kind in _METADATA and not self.shapes_change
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
            return [syntax.assign_attribute(self.module(attribute.owner), attribute.name, self.express(args["value"]))]
        if op.kind == "prim::SetField":
            return [syntax.assign_attribute(self.express(args["self"]), args["name"], self.express(args["value"]))]
        if op.kind == "prim::Unpack":
            return [syntax.assign(syntax.tuple_of(map(self.variable, op.results)), self.express(args["self"]))]
        if op.kind == "prim::CreateObject" and _constructor_call(op.result):
            return []
        if statement := self.write_in_place(op):
            return [statement]
        results, python = op.results, self.expression(op)
        if isinstance(python, ast.stmt) or (is_builtin(op) and _returns_its_list(op)):
            self.share(op)
            return [python if isinstance(python, ast.stmt) else ast.Expr(python)]
        if op.kind == "prim::Call" and op.callee.name == "__init__" and _constructor_call(op.operands[0]) is op:
            results = [value for value in op.operands[:1] if isinstance(value, Value)]
        if not any(result.users for result in results):
            return [ast.Expr(python)]
        targets: list[ast.expr] = [self.variable(result) for result in results]
        if op.kind == "prim::CallLayer" and len(targets) == 3:  # an LSTM
            targets[1:] = [syntax.tuple_of(targets[1:])]
        return [syntax.assign(syntax.one_or_tuple(targets), python)]

    def share(self, op: Op) -> None:
        """The op's result is the object that it changed."""
        for result in op.results:
            if result.users:
                result.replace_with(op.args[written_arguments(op.kind)[0]])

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
        if op.kind in ("aten::index_put_", "aten::index_put_.hacked_twin") and args["accumulate"] is False:
            target = syntax.subscript(self.express(args["self"]), tensor_index(args["indices"], self.express))
            self.share(op)
            return syntax.assign(target, self.express(args["values"]))
        operator = _AUGMENTED.get(op.kind.partition(".")[0].removeprefix("aten::"))
        tensor = args.get("self")
        if operator and not is_builtin(op) and isinstance(tensor, Value) and list(args.values())[2:] in ([], [1]):
            if op.result.users or tensor.use_count > 1:
                self.share(op)
                return ast.AugAssign(self.variable(tensor), operator(), self.express(args["other"]))
        return None

    def expression(self, op: Op) -> ast.expr | ast.stmt:
        args, express = op.args, self.express
        match op.kind:
            case "prim::Call" | "prim::CallLayer":
                return self.call(op)
            case "prim::CallPython":
                positional, keywords = keywords_for(op.callee, dict(args))
                named = {name: self.express_tuples(arg) for name, arg in keywords.items()}
                return syntax.call(self.namespace.function(op.callee), *map(self.express_tuples, positional), **named)
            case "prim::GetAttr":
                return express(args["attribute"])
            case "prim::GetField":
                return syntax.attribute(express(args["self"]), args["name"])
            case "prim::CreateObject":
                return syntax.call("object.__new__", self.namespace.annotation(op.result.type))
            case "prim::ListConstruct":
                return express(args["items"])
            case "prim::TupleConstruct" if op.result.type.definition:
                return syntax.call(self.namespace.annotation(op.result.type), *map(express, args["items"]))
            case "prim::TupleConstruct":
                return syntax.tuple_of(map(express, args["items"]))
            case "prim::DictConstruct":
                return ast.Dict([express(key) for key in args["keys"]], [express(value) for value in args["values"]])
            case "prim::TupleIndex" if (definition := args["tup"].type.definition) and isinstance(args["i"], int):
                return syntax.attribute(express(args["tup"]), list(definition.fields)[args["i"]])
            case "prim::IsInstance":
                classes = [self.namespace.runtime_class(type) for type in args["types"]]
                return syntax.call("isinstance", express(args["self"]), syntax.one_or_tuple(classes))
            case "python::divide":
                return ast.BinOp(express(args["number"]), ast.Div(), express(args["tensor"]))
            case "prim::ToList":
                return syntax.call(syntax.attribute(express(args["self"]), "tolist"))
            case "aten::index.Tensor" | "aten::index.Tensor_hacked_twin":
                return syntax.subscript(express(args["self"]), tensor_index(args["indices"], express))
        if op in self.indexes:
            return self.indexes[op].express(express)
        python = spell(op, express)
        # Where TorchScript gives a list, Python may give a tuple or a `torch.Size`.
        if isinstance(python, ast.expr) and not is_builtin(op) and len(op.results) == 1 and _needs_list(op.result):
            return syntax.call("list", python)
        return python

    def call(self, op: Op) -> ast.expr:
        args = dict(op.args)
        if op.kind == "prim::CallLayer":
            assert op.layer and op.layer.recipe
            inlined = all(name.startswith("_") for name in args)
            positional, keywords = (
                (list(args.values()), {}) if inlined else keywords_for(op.layer.recipe[0].forward, args)
            )  # type: ignore[attr-defined]
            node = syntax.call(self.module(op.layer), *map(self.express_tuples, positional))
        else:
            function = self.callee(op, args)
            defaults = op.callee.defaults
            keywords = {
                name: arg for name, arg in args.items() if name in defaults and not _is_given(arg, defaults[name])
            }
            node = syntax.call(function, *(self.express(arg) for name, arg in args.items() if name not in defaults))
        node.keywords = [ast.keyword(syntax.to_identifier(name), self.express(arg)) for name, arg in keywords.items()]
        if (module := called_module(op)) and module in self.optional:
            is_absent = ast.Compare(self.module(module), [ast.Is()], [syntax.literal(None)])
            return ast.IfExp(is_absent, self.express(op.operands[0]), node)
        return node

    def callee(self, op: Op, args: dict[str, Arg]) -> ast.expr:
        """Takes a class's `self` out of the arguments."""
        owner, name = op.callee.owner, self.namespace.name_of(op.callee)
        if isinstance(owner, Module):
            is_plain = name == "forward" and owner is not self.method.owner
            return self.module(owner) if is_plain else syntax.attribute(self.module(owner), name)
        if not isinstance(owner, Class):
            return syntax.name(name)
        if not op.callee.body.params or op.callee.body.params[0].type.definition is not owner:
            return syntax.attribute(syntax.name(self.namespace.name_of(owner)), name)
        instance = args.pop(op.callee.keywords[0])
        if _constructor_call(instance) is op:
            return syntax.name(self.namespace.name_of(owner))
        return self.express(instance) if name == "__call__" else syntax.attribute(self.express(instance), name)

    def shape(self, reads: list[Op]) -> list[ast.stmt]:
        """Several sizes of one tensor, as `n, c = x.shape`."""
        tensor = reads[0].args["self"]
        rank = _rank(tensor)
        axes: dict[int, Value] = {}
        for op in reads:
            first = axes.setdefault(op.args["dim"] % rank if rank else op.args["dim"], op.result)
            self.ids[op.result] = self.variable(first).id
        shape = syntax.attribute(self.express(tensor), "shape")
        low, high = (0, rank) if rank else (min(axes), max(axes) + 1)
        if not rank:
            shape = syntax.subscript(
                shape, ast.Slice(*(syntax.literal(bound) if bound else None for bound in (low, high)))
            )
        targets = [self.variable(axes[axis]) if axis in axes else ast.Name("_") for axis in range(low, high)]
        return [syntax.assign(syntax.tuple_of(targets), shape)]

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
        index, *params = op.blocks[0].params
        for param, result in zip(params, op.results, strict=False):
            param.name = param.name or result.name
            self.ids[result] = self.variable(param).id
        statements = self.copies(op.results, op.args["carried"])
        is_conditional = any(jump.args.get("condition", True) is not True for jump in [op, *jumps_of(op)])
        flag = self.new_variable(BOOL, noun="running") if is_conditional else None
        if flag:
            statements.append(syntax.assign(ast.Name(flag), self.express(op.args["condition"])))
        header = self.loop_header(op, index, params[len(op.results) :])
        self.loops.append((op, flag))
        body = self.block(op.blocks[0])
        self.loops.pop()
        for container in op.args.get("over", ()):
            self.loop_modules.pop(container.children["0"] if isinstance(container, Module) else container, None)
        if header is None:
            return [*statements, ast.While(ast.Name(flag) if flag else syntax.literal(True), body, [])]
        if flag:
            body.insert(0, ast.If(syntax.negated(ast.Name(flag)), [ast.Break()], []))
        return [*statements, ast.For(*header, body, [], lineno=0)]

    def loop_header(self, op: Op, index: Value, items: list[Value]) -> tuple[ast.expr, ast.expr] | None:
        """The target and the iterable of a `for`. None for a `while`."""
        counter = self.variable(index)
        self.draft.variables[counter.id].noun = "i"
        if "range" in op.args:
            bounds = op.args["range"]
            return counter, syntax.call("range", *map(self.express, bounds[:2] if bounds[2] == 1 else bounds))
        if op.args["trips"] is not None:
            return counter, syntax.call("range", self.express(op.args["trips"]))
        if "over" not in op.args:
            return (counter, syntax.call("itertools.count")) if index.users else None
        sources = [self.express(source) for source in op.args["over"]]
        targets: list[ast.expr] = [self.variable(item) for item in items]
        for container in () if items else op.args["over"]:
            self.loop_modules[container.children["0"]] = identifier = self.new_variable(ANY, item_name(container.name))
            targets.append(ast.Name(identifier))
        source = sources[0] if len(sources) == 1 else syntax.call("zip", *sources, strict=syntax.literal(not items))
        if index.users:
            return syntax.tuple_of([counter, syntax.one_or_tuple(targets)]), syntax.call("enumerate", source)
        return syntax.one_or_tuple(targets), source


def _is_given(arg: Arg, default: object) -> bool:
    return is_default(arg, default) and (type(arg) is type(default) or type(arg) is tuple)


def _reshapes(method: Method, effectful: set[Op]) -> bool:
    """Whether it may change a tensor's sizes in place."""
    writers = (op for op in method.walk() if op in effectful)
    return any(
        _reshapes(op.callee, effectful) if op.kind == "prim::Call" else reshapes_in_place(op.kind) for op in writers
    )


def _constructor_call(instance: Arg) -> Op | None:
    """The call of `__init__` that follows the creation of an object."""
    if not (isinstance(instance, Value) and instance.comes_from("prim::CreateObject")):
        return None
    calls = (user for user in instance.users if isinstance(user, Op) and user.kind == "prim::Call")
    return next((call for call in calls if call.callee.name == "__init__" and call.operands[0] is instance), None)


def _returns_its_list(op: Op) -> bool:
    return op.kind.partition(".")[0] in ("aten::append", "aten::add_")


def _needs_list(value: Value) -> bool:
    def takes_any_sequence(user: Op | Block) -> bool:
        if not isinstance(user, Op):
            return False
        if user.kind == "aten::slice.t":
            return not _needs_list(user.result)
        if user.kind == "prim::Loop":
            return value not in user.args["carried"]
        if user.kind in (
            "prim::Unpack",
            "prim::CallPython",
            "aten::__getitem__.t",
            "aten::len.t",
            "aten::list.t",
            "aten::format",
        ):
            return True
        return user.kind.startswith("aten::") and not is_builtin(user)

    return value.type.name == "list" and not all(map(takes_any_sequence, value.users))


def _shape_reads(ops: list[Op]) -> dict[Op, list[Op]]:
    """The groups of sizes that are worth unpacking together, by their first op."""
    reads: defaultdict[tuple[Value | Attribute, bool], list[Op]] = defaultdict(list)
    for op in ops:
        tensor, dim = op.args.get("self"), op.args.get("dim")
        if op.kind == "aten::size.int" and isinstance(tensor, (Value, Attribute)) and isinstance(dim, int):
            reads[tensor, dim < 0 and not _rank(tensor)].append(op)
    return {
        group[0]: group
        for group in reads.values()
        if len({op.args["dim"] for op in group}) > 1 and any(op.result.name or not _is_read_at_once(op) for op in group)
    }


def _rank(tensor: Value | Attribute) -> int | None:
    return tensor.rank if isinstance(tensor, Value) else tensor.value.dim()


def _is_read_at_once(op: Op) -> bool:
    """Whether a size has one reader, which comes before any further work on tensors."""
    following = op.next
    while following and following is not op.result.only_user and not any(r.type.is_mutable for r in following.results):
        following = following.next
    return following is op.result.only_user
