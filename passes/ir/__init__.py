"""The IR: modules hold attributes and methods, methods hold blocks of ops in SSA form.

An argument of an op is one of:

- a `Value`;
- an `Attribute` that nothing ever reassigns, standing for the object stored there;
- a literal: None, bool, int, float, complex, str, `Member`, or a torch dtype, device, layout or memory format;
- a tuple of arguments, standing for a list that the op only reads.

An op with a schema has the overload's name as its kind (`aten::add.Tensor`, `aten::relu`), and
every argument of the schema, by name and in order. A schema's variable arguments are one tuple
named `rest`. The other kinds are these:

    prim::Call             one argument per parameter of `callee`, one result per result of it
    prim::CallPython       `callee` is a Python function, and the arguments are its keywords
    prim::CallLayer        `layer` is a standard layer with a `recipe`; the arguments are its forward's
    prim::If               condition; two blocks, whose results are the op's
    prim::Loop             trips (None for no limit), condition, carried; one block that takes
                           (index, *carried) and gives (condition, *carried)
    prim::With             context; one block that takes the `as` target, and whose results are the op's
    prim::GetAttr          attribute: one that is reassigned somewhere, or `training`
    prim::SetAttr          attribute, value
    prim::CreateObject     the class is the result's type
    prim::GetField         self, name
    prim::SetField         self, name, value
    prim::ListConstruct    items
    prim::TupleConstruct   items; the result's type says whether it is a named tuple
    prim::DictConstruct    keys, values
    prim::Unpack           self: a list or a tuple; one result per item
    prim::IsInstance       self, types
    prim::ToList           self
    prim::Uninitialized    a result that is never read
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from unjit.passes.ir.types import TENSOR, Class, Type

Arg: TypeAlias = Any


def leaves(arg: Arg) -> list[Arg]:
    """The argument itself, or everything in it if it is a tuple."""
    if type(arg) is not tuple:
        return [arg]
    found = []
    for item in arg:
        if type(item) is tuple:
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_leaves(arg: Arg, change: Callable[[Arg], Arg]) -> Arg:
    return tuple(map_leaves(item, change) for item in arg) if type(arg) is tuple else change(arg)


def is_literal(arg: Arg) -> bool:
    return not any(isinstance(leaf, (Value, Attribute)) for leaf in leaves(arg))


def identity(arg: Arg) -> Any:
    """A key that is equal only for interchangeable arguments. `==` confuses 1, 1.0 and True, and 0.0 and -0.0."""
    if type(arg) is tuple:
        return tuple(map(identity, arg))
    return (type(arg), repr(arg)) if isinstance(arg, (bool, float, complex)) else arg


class Value:
    """A result of an op, or a parameter of a block. `name` is a hint, and need not be unique."""

    __slots__ = ("_users", "dtype", "name", "origin", "rank", "type")

    def __init__(self, origin: Op | Block, type: Type, name: str | None = None) -> None:
        self.origin = origin
        self.type = type
        self.name = name
        self.rank: int | None = None  # the rank at creation, if proven for every call that the source accepts
        self.dtype: Any = None  # the proven dtype of a Python function's result, which no analysis can infer
        self._users: dict[Op | Block, int] = {}

    @property
    def op(self) -> Op | None:
        return self.origin if isinstance(self.origin, Op) else None

    @property
    def users(self) -> list[Op | Block]:
        """The ops that read this value, and the blocks that have it as a result."""
        return list(self._users)

    @property
    def use_count(self) -> int:
        return sum(self._users.values())

    @property
    def only_user(self) -> Op | None:
        """The op that reads this value, if it is read exactly once."""
        if len(self._users) != 1:
            return None
        ((user, count),) = self._users.items()
        return user if count == 1 and isinstance(user, Op) else None

    def comes_from(self, *kinds: str) -> bool:
        return isinstance(self.origin, Op) and self.origin.kind in kinds

    def replace_with(self, new: Arg, where: Callable[[Op | Block], bool] | None = None) -> None:
        """Make the users read `new` instead."""
        if isinstance(new, Value) and new.name is None:
            new.name = self.name
        for user in self.users:
            if where is None or where(user):
                user.map_args(lambda leaf: new if leaf is self else leaf)

    def __repr__(self) -> str:
        return f"%{self.name or ''}.{id(self) >> 4 & 0xFFFF:x}"


def _count_uses(user: Op | Block, arg: Arg, step: int) -> None:
    if isinstance(arg, Value):
        if count := arg._users.get(user, 0) + step:
            arg._users[user] = count
        else:
            del arg._users[user]
    elif type(arg) is tuple:
        for item in arg:
            _count_uses(user, item, step)


class Op:
    """One operation. Change its arguments through `set` and `become`, which keep the values' users right."""

    __slots__ = ("_args", "block", "blocks", "callee", "kind", "layer", "next", "previous", "results")

    def __init__(
        self,
        kind: str,
        args: Mapping[str, Arg],
        types: Sequence[Type] = (TENSOR,),
        *,
        layer: Module | None = None,
        callee: Any = None,
    ) -> None:
        self.kind = kind
        self._args = dict(args)
        self.results = [Value(self, type) for type in types]
        self.blocks: list[Block] = []
        self.layer = layer  # the standard layer that this op was inlined from
        self.callee = callee  # a Method, or a Python function
        self.block: Block | None = None  # None once erased
        self.previous: Op | None = None
        self.next: Op | None = None
        _count_uses(self, tuple(self._args.values()), 1)

    @property
    def args(self) -> Mapping[str, Arg]:
        return self._args

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def operands(self) -> list[Value | Attribute]:
        """The arguments that are not literals, those inside lists included."""
        return [leaf for leaf in leaves(tuple(self._args.values())) if isinstance(leaf, (Value, Attribute))]

    def set(self, name: str, arg: Arg) -> None:
        _count_uses(self, self._args.get(name), -1)
        self._args[name] = arg
        _count_uses(self, arg, 1)

    def map_args(self, change: Callable[[Arg], Arg]) -> None:
        self.become(self.kind, {name: map_leaves(arg, change) for name, arg in self._args.items()})

    def become(self, kind: str, args: Mapping[str, Arg]) -> None:
        """Turn into another op, with the same results and place."""
        _count_uses(self, tuple(self._args.values()), -1)
        self.kind, self._args = kind, dict(args)
        _count_uses(self, tuple(self._args.values()), 1)

    def add_block(self) -> Block:
        self.blocks.append(Block(self))
        return self.blocks[-1]

    def insert_before(self, anchor: Op) -> Op:
        assert anchor.block is not None
        return anchor.block.link(self, anchor.previous, anchor)

    def insert_after(self, anchor: Op) -> Op:
        assert anchor.block is not None
        return anchor.block.link(self, anchor, anchor.next)

    def detach(self) -> Op:
        """Take the op out of its block, to be inserted elsewhere."""
        assert self.block is not None
        self.block.unlink(self)
        return self

    def erase(self) -> None:
        """Remove the op, whose results must have no users left."""
        for block in self.blocks:
            block.clear()
        self.become(self.kind, {})
        self.detach()

    def replace_with(self, *new: Arg) -> None:
        """Make the users of each result read the matching argument instead, and remove the op."""
        for result, arg in zip(self.results, new, strict=True):
            result.replace_with(arg)
        self.erase()

    def copy(self, renamed: dict[Value, Arg]) -> Op:
        """Return a copy that is in no block, with its inputs mapped by `renamed`.

        The copy's results are added to `renamed`.
        """
        args = {name: rename(arg, renamed) for name, arg in self._args.items()}
        twin = Op(self.kind, args, [result.type for result in self.results], layer=self.layer, callee=self.callee)
        for block in self.blocks:
            block.copy_into(twin.add_block(), renamed)
        for old, new in zip(self.results, twin.results, strict=True):
            new.name, new.rank, new.dtype = old.name, old.rank, old.dtype
            renamed[old] = new
        return twin

    def __repr__(self) -> str:
        args = ", ".join(f"{name}={arg!r}" for name, arg in self._args.items())
        callee = f" {self.callee!r}" if self.callee else ""
        layer = f"  # {self.layer.path}" if self.layer else ""
        return f"{', '.join(map(repr, self.results))} = {self.kind}{callee}({args}){layer}"


def rename(arg: Arg, renamed: Mapping[Value, Arg]) -> Arg:
    return map_leaves(arg, lambda leaf: renamed.get(leaf, leaf) if isinstance(leaf, Value) else leaf)


class Block:
    """Parameters, a linked list of ops, and results."""

    __slots__ = ("_results", "first", "last", "owner", "params")

    def __init__(self, owner: Op | Method) -> None:
        self.owner = owner
        self.params: list[Value] = []
        self.first: Op | None = None
        self.last: Op | None = None
        self._results: tuple[Arg, ...] = ()

    @property
    def results(self) -> tuple[Arg, ...]:
        return self._results

    @results.setter
    def results(self, results: Iterable[Arg]) -> None:
        new = tuple(results)
        _count_uses(self, self._results, -1)
        self._results = new
        _count_uses(self, new, 1)

    @property
    def ops(self) -> list[Op]:
        """A snapshot of the block's own ops."""
        ops, op = [], self.first
        while op is not None:
            ops.append(op)
            op = op.next
        return ops

    def walk(self, *kinds: str) -> Iterator[Op]:
        """The ops of these kinds, or all, in order, nested ones too. Ops may be erased and added meanwhile."""
        for op in self.ops:
            if op.block is not None and (not kinds or op.kind in kinds):
                yield op
            for block in op.blocks:
                yield from block.walk(*kinds)

    def add_param(self, type: Type, name: str | None = None) -> Value:
        self.params.append(Value(self, type, name))
        return self.params[-1]

    def append(self, op: Op) -> Op:
        return self.link(op, self.last, None)

    def map_args(self, change: Callable[[Arg], Arg]) -> None:
        self.results = map_leaves(self._results, change)

    def clear(self) -> None:
        self.results = ()
        for op in reversed(self.ops):
            op.erase()

    def copy_into(self, twin: Block, renamed: dict[Value, Arg]) -> None:
        for param in self.params:
            renamed[param] = twin.add_param(param.type, param.name)
        for op in self.ops:
            twin.append(op.copy(renamed))
        twin.results = rename(self._results, renamed)

    def link(self, op: Op, previous: Op | None, following: Op | None) -> Op:
        assert op.block is None
        op.block, op.previous, op.next = self, previous, following
        if previous:
            previous.next = op
        else:
            self.first = op
        if following:
            following.previous = op
        else:
            self.last = op
        return op

    def unlink(self, op: Op) -> None:
        if op.previous:
            op.previous.next = op.next
        else:
            self.first = op.next
        if op.next:
            op.next.previous = op.previous
        else:
            self.last = op.previous
        op.block = op.previous = op.next = None

    def dump(self, indent: str = "  ") -> str:
        lines = []
        for op in self.ops:
            lines.append(f"{indent}{op!r}")
            for block in op.blocks:
                lines += [f"{indent}  block{tuple(block.params)}:", block.dump(indent + "    ")]
        return "\n".join([*lines, f"{indent}-> {self._results!r}"])


class Method:
    """A method of a module or a class, or a function. Its parameters' names are unique."""

    def __init__(self, name: str, owner: Module | Class | None) -> None:
        self.name = name
        self.owner = owner
        self.body = Block(self)
        self.keywords: list[str] = []  # the parameters' names, by which calls pass their arguments
        self.defaults: dict[str, Any] = {}
        self.result_types: list[Type] = []
        self.converted: list[Value] = []  # the float parameters for which the Python code must convert an int
        self.is_traced_call = False  # a traced call of a submodule, so its signature may be changed

    def add_param(self, type: Type, name: str) -> Value:
        self.keywords.append(name)
        return self.body.add_param(type, name)

    def walk(self, *kinds: str) -> Iterator[Op]:
        return self.body.walk(*kinds)

    def dump(self) -> str:
        return f"def {self!r}{tuple(self.body.params)}:\n{self.body.dump()}"

    def __repr__(self) -> str:
        owner = self.owner.path if isinstance(self.owner, Module) else self.owner.name if self.owner else ""
        return f"{owner}.{self.name}" if owner else self.name


@dataclass(eq=False)
class Attribute:
    """Something that a module stores. Tied attributes hold the same tensor object.

    A `constant` is a tensor that was embedded in the graph. Unlike a parameter or a buffer, it is not in the
    `state_dict` and cannot be trained or replaced, so passes may compute with it.
    """

    owner: Module
    name: str
    value: Any
    role: Literal["parameter", "buffer", "constant", "plain"]
    type: Type = TENSOR

    @property
    def path(self) -> str:
        return f"{self.owner.path}.{self.name}" if self.owner.path else self.name

    def __repr__(self) -> str:
        return f"@{self.path}"


@dataclass(eq=False)
class Module:
    """One instance of a module. A standard layer that was inlined has attributes and no methods."""

    name: str  # in its parent
    class_name: str  # qualified and unmangled: `torch.nn.modules.conv.Conv2d`
    parent: Module | None = None
    children: dict[str, Module] = field(default_factory=dict)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    methods: dict[str, Method] = field(default_factory=dict)
    recipe: tuple[type, dict[str, Any]] | None = None  # a class and its arguments, for `prim::CallLayer`

    @property
    def path(self) -> str:
        if self.parent is None:
            return ""
        return f"{self.parent.path}.{self.name}" if self.parent.parent else self.name

    @property
    def short_class_name(self) -> str:
        return self.class_name.rpartition(".")[2]

    def walk(self) -> Iterator[Module]:
        """This module and all below it, parents first."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def contains(self, other: Module | None) -> bool:
        while other is not None and other is not self:
            other = other.parent
        return other is self

    def free_name(self, wish: str) -> str:
        name, number = wish, 1
        while name in self.attributes or name in self.children or name in self.methods:
            number += 1
            name = f"{wish}_{number}"
        return name

    def add_constant(self, wish: str, tensor: Any) -> Attribute:
        name = self.free_name(wish)
        self.attributes[name] = Attribute(self, name, tensor, "constant")
        return self.attributes[name]

    def __repr__(self) -> str:
        return f"<{self.path or 'model'}: {self.short_class_name}>"


@dataclass(eq=False)
class Program:
    """A whole model. The root's methods are its public ones.

    A method names only attributes, layers and methods that are at or below its own module.
    """

    root: Module
    functions: list[Method] = field(default_factory=list)
    classes: list[Class] = field(default_factory=list)
    source_format: str = "TorchScript"
    traced: bool = True  # no method was scripted
    hides_numbers: bool = True  # tracing or export may have turned Python numbers into 0-d tensors
    checks_inputs: bool = False  # the source accepts only the example's dtypes and the declared ranks

    def methods(self) -> list[Method]:
        owners: list[Module | Class] = [*self.root.walk(), *self.classes]
        return [*(method for owner in owners for method in owner.methods.values()), *self.functions]

    def twins(self) -> Iterator[tuple[Value, ...]]:
        """Yield groups of corresponding values, from instances of one class that run the same sequence of ops."""
        kin: dict[tuple[str, ...], list[list[Value]]] = {}
        for method in self.methods():
            if isinstance(method.owner, Module):
                ops = list(method.walk())
                values = [*method.body.params, *(result for op in ops for result in op.results)]
                key = method.owner.class_name, str(len(values)), *(op.kind for op in ops)
                kin.setdefault(key, []).append(values)
        for instances in kin.values():
            yield from zip(*instances, strict=True) if len(instances) > 1 else ()

    def entries(self) -> list[Method]:
        """The methods that may be called from outside, with any arguments."""
        methods = self.methods()
        called = {op.callee for method in methods for op in method.walk("prim::Call")}
        return [m for m in methods if m not in called or m.owner is self.root or isinstance(m.owner, Class)]

    def dump(self) -> str:
        return "\n\n".join(method.dump() for method in self.methods())
