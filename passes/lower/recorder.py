"""Decomposes the ops that depend on the inputs, until each part has a rule that gives nodes of the small op set.

Every op also runs on the example. That gives the dtype of its result, and says whether that shares memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from unjit.passes.analysis.effects import LAYOUT
from unjit.passes.ir import Op, traits
from unjit.passes.ir.guards import decide, require
from unjit.passes.ir.limit import READS_VALUES, SIZED_BY_VALUES, Limit
from unjit.passes.ir.schemas import arguments_of, kernel_of
from unjit.passes.ir.sizes import (
    Size,
    Symbolic,
    example,
    is_free,
    product_of,
    symbolic_in,
    value_of,
)
from unjit.passes.lower import layouts, views
from unjit.passes.lower.memory import Derive
from unjit.passes.lower.mode import Mode
from unjit.passes.lower.quantized import Quantized
from unjit.passes.lower.stand_ins import StandIn, for_torch, from_torch, stand_in
from unjit.passes.lower.tape import Tape, changed, shares_memory, tensors_in
from unjit.passes.ops import Trait, record_of
from unjit.passes.ops.quantized import kernel_of_layer
from unjit.passes.ops.record import Result
from unjit.passes.small import make
from unjit.passes.small.graph import REFUSED, Node, Obstacle, Refusal, Shape, in_order, stamp
from unjit.passes.small.numbers import followed

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FROM_NUMBERS = ("prim::NumToTensor", "aten::tensor", "aten::as_tensor")


def _is_counted(size: Any) -> bool:
    return getattr(size, "from_data", False)


class Recorder(Mode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape, self._memory = tape, tape.memory
        self._ops: list[OpOverload] = []  # a stack: the model's op, then the ops that it decomposes into
        self._followed: dict[Node, Any] = {}
        self._quantized = Quantized(tape, self._inside)

    def shape_of(self, tensor: Tensor) -> Shape:
        return self._tape.shape_of(tensor)

    def module(self, op: Op, args: dict[str, Any]) -> None:
        """Keep no module whole: the walk enters every call."""

    def tensor_op(self, op: Op, args: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        subject: Any = next(iter(args.values()), None)
        if op.kind == LAYOUT and args["layout"].copies and self._memory.is_traced(subject):
            return self._bound(run(args), layouts.lowered(args["layout"], self._memory.read(subject)))
        if traits.base_of(op.kind) in _FROM_NUMBERS and is_free(subject):
            result = run(example(args))
            items = [make.full([1], number, result.dtype) for number in np.array(subject, dtype=object).flat]
            return self._bound(result, make.concat(items, 0))
        if traits.is_dispatched(op.kind):
            named = {formal.name for formal in arguments_of(op.kind) if formal.kwarg_only}
            given = [arg for name, arg in args.items() if name not in named]
            return self.record(kernel_of(op.kind), given, {name: args[name] for name in named})
        if op.kind == "prim::CallLayer" and op.layer and "quantized" in op.layer.class_name:
            kernel, settings = kernel_of_layer(op.layer)
            return self.record(kernel, [subject, *settings], {})
        helper = op.callee.__name__ if op.kind == "prim::CallPython" else ""
        if helper == "reshape_keeping" and any(map(_is_counted, args["shape"])):
            return self.record(aten.reshape.default, [subject, self._kept_sizes(subject, args["shape"])], {})
        if (result := self._quantized.of_onnx(helper, args, run)) is not None:
            return result
        with _WithoutReads(self._memory.is_traced):
            return self._inside(run, args)

    def _kept_sizes(self, x: Tensor, sizes: Sequence[Any]) -> list[Any]:
        """Resolve the zeros of an ONNX Reshape, which mean "keep this axis". A data-dependent size must not be 0."""
        own = dict(enumerate(self.shape_of(x)))
        for axis, size in enumerate(sizes):
            if _is_counted(size) and size != own.get(axis, size):
                require("ge", size, 1)
        return [
            size if _is_counted(size) or not decide("eq", size, 0) else own[axis] for axis, size in enumerate(sizes)
        ]

    def numbers_in(self, op: Op | None, tensor: Tensor) -> Any:
        node = self._memory.read(tensor)
        if (known := followed(node, self._followed)) is not None:
            return known.tolist()
        flat, values = make.reshape(node, make.fixed([product_of(node.shape)])), tensor.flatten().tolist()
        read = [
            self._tape.value(make.part(flat, 0, at, 1), [x] * self._tape.guards.examples) for at, x in enumerate(values)
        ]
        return np.array(read, dtype=object).reshape(tensor.shape).tolist()

    def _inside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call torch's code, and record the ops that it runs."""
        args, kwargs = changed(self._for_torch, (args, kwargs))
        try:
            with self:
                return changed(from_torch, function(*args, **kwargs))
        except (RuntimeError, TypeError, AttributeError, AssertionError, ValueError, IndexError) as error:
            raise Limit(
                "" if self._free_in(args, kwargs) else str(error).partition("\n")[0][:200], self._free_in(args, kwargs)
            ) from error

    def _for_torch(self, value: Any) -> Any:
        if isinstance(value, Tensor) and is_free(shape := self._tape.shape_of(value)):
            return stand_in(value, shape)
        return for_torch(value)

    def _free_in(self, *values: Any) -> list[Symbolic]:
        if not self._tape.readings:
            return []
        own = changed(from_torch, values)
        return list(symbolic_in([own, *map(self._tape.shape_of, tensors_in(own))]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.record(op, *changed(from_torch, (args, kwargs or {})))
        if args and isinstance(args[0], StandIn) and result is args[0].example:
            if torch.Tag.inplace_view in op.tags:
                args[0].data = self._for_torch(result)
            return args[0]
        return changed(self._for_torch, result)

    def record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._ops.append(op)
        try:
            result = self._record(aten.reshape.default if op is aten.view.default else op, args, kwargs)
            for tensor in tensors_in(result) if self._memory.blocks else ():
                self._memory.note_new(tensor)
            return result
        except Limit as limit:
            if len(self._ops) > 1:
                raise
            return self._refused(op, args, kwargs, limit)  # and continue, to report all obstacles at once
        finally:
            self._ops.pop()

    def _refused(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], limit: Limit) -> Any:
        obstacle = Obstacle.of(self._tape.origin, limit)
        sources = tuple(self._memory.read(x) for x in tensors_in((args, kwargs)) if self._memory.is_traced(x))
        result = op(*example(args), **example(kwargs))
        # Stop at an empty result: it would be taken for a constant, although its other sizes may be free.
        if op._schema.is_mutable or op.is_view or not min((x.numel() for x in tensors_in(result)), default=0):
            raise Refusal(obstacle)
        for tensor in tensors_in(result):
            self._memory.bind(
                tensor,
                Node(REFUSED, sources, tuple(tensor.shape), tensor.dtype, {"obstacle": obstacle}, obstacle.origin),
            )
        return result

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind, tensors = op.name(), tensors_in((args, kwargs))
        if self._quantized.takes(op, tensors):
            return self._quantized.record(op, args, kwargs, partial(_functional, op))
        record, free, is_random = (
            record_of(kind),
            self._free_in(args, kwargs),
            torch.Tag.nondeterministic_seeded in op.tags,
        )
        is_traced = bool(free) or (
            Trait.READS_ONLY_SIZES not in record.traits and any(map(self._memory.is_traced, tensors))
        )

        def run() -> Any:
            return op(*example(args), **example(kwargs))

        if torch.Tag.inplace_view in op.tags:
            self._memory.become(args[0], self._inside(_functional(op), *args, **kwargs))
            return run()
        if not (is_traced or op.is_view or is_random or (op._schema.is_mutable and self._memory.blocks)):
            if op._schema.is_mutable:
                self._memory.forget_constants()
            is_unset = "empty" in op._schema.name and "quantized" not in kind
            return run().zero_() if is_unset else run()  # zeroed, so that no uninitialized memory is saved
        if op is aten._local_scalar_dense.default:
            return self.numbers_in(None, self.record(aten.reshape.default, [args[0], []], {}))
        if traits.written_arguments(kind) in (("self",), ("out",)):
            return self._write(op, args, kwargs)
        has_empty = not (free or op._schema.is_mutable) and any(not x.numel() for x in tensors)
        if has_empty and tensors_in(result := run()) and not any(x.numel() for x in tensors_in(result)):
            return result
        given = [
            *args,
            *(kwargs.get(formal.name, formal.default_value) for formal in op._schema.arguments[len(args) :]),
        ]
        if record.decompose and (result := self._instead(op, run, record.decompose, *given)) is not NotImplemented:
            return result
        if record.lower and (result := self._by_rule(record.lower, run(), given)) is not NotImplemented:
            return result
        return self._by_torch(op, run, args, kwargs)

    def _by_torch(self, op: OpOverload, run: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Lower the op by torch's own decomposition. If the C++ one rejects free sizes, try the Python one."""
        parts = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        # Without a C++ kernel the call crashes.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            try:
                return self._inside(partial(op._op_dk, _COMPOSITE), *args, **kwargs)
            except Limit as limit:
                if not (limit.free and (parts := parts or op.py_kernels.get(_COMPOSITE))):
                    raise
        elif op.is_view and isinstance(result := run(), Tensor):
            self._bind_view(result, args[0], views.by_strides(result, args[0]), is_free=False)
            return result
        elif torch.Tag.nondeterministic_seeded in op.tags:
            raise Limit("random numbers")
        if (
            parts
            and self._ops.count(op) < 3
            and (result := self._instead(op, run, parts, *args, **kwargs)) is not NotImplemented
        ):
            return result
        raise Limit(READS_VALUES if torch.Tag.data_dependent_output in op.tags else "")

    def _instead(
        self, op: OpOverload, run: Callable[[], Any], parts: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Record the ops of a decomposition. The model still gets the original op's result, for its strides."""
        same = self._inside(parts, *args, **kwargs)
        if same is NotImplemented or op.is_view or not tensors_in(same):
            return same
        writes = op._schema.is_mutable or traits.base_of(op.name()) in traits.UPDATES_STATISTICS
        return same if writes else self._bound(run(), list(map(self._memory.read, tensors_in(same))))

    def _by_rule(self, rule: Callable[..., Any], result: Any, given: Sequence[Any]) -> Any:
        tensors, unknown = tensors_in(result), []

        def new_size(tensor: Tensor, axis: int, count: Node | None = None) -> Size:
            if count:
                return self._tape.value(count, [tensor.size(axis)] * self._tape.guards.examples)
            unknown.append(self._tape.guards.leaf("", [tensor.size(axis)] * self._tape.guards.examples, from_data=True))
            return value_of(unknown[-1])

        subject = given[0] if given else None
        if isinstance(result, Tensor) and isinstance(subject, Tensor) and shares_memory(result, subject):
            out, rest = Result(tuple(result.shape), result.dtype, _no_size), self._nodes(given[1:])
            if (
                result.dtype.to_real() != subject.dtype.to_real()
                if result.is_complex() or subject.is_complex()
                else result.dtype != subject.dtype
            ):
                return NotImplemented
            if result is not subject:
                self._bind_view(
                    result,
                    subject,
                    lambda x: rule(out, x, *rest),
                    is_free=is_free(rest, [x.shape for x in rest if isinstance(x, Node)]),
                )
            return result
        if not any(map(self._memory.is_traced, tensors_in(given))) and not is_free(given) and self._ops[-1].is_view:
            return result
        outs = [Result(tuple(x.shape), x.dtype, partial(new_size, x)) for x in tensors]
        made = rule(outs[0] if isinstance(result, Tensor) else outs, *self._nodes(given))
        if made is NotImplemented:
            return made
        nodes = [made] if isinstance(made, Node) else list(made)
        for leaf in unknown:
            first = next(x for x in in_order(nodes, lambda x: x.origin is not None) if value_of(leaf) in x.shape)
            self._tape.readings[leaf] = make.dimension(first, first.shape.index(value_of(leaf)))
        return self._bound(result, nodes)

    def _nodes(self, values: Sequence[Any]) -> list[Any]:
        return list(changed(lambda x: self._memory.read(x) if isinstance(x, Tensor) else x, values))

    def _bound(self, result: Any, nodes: Node | Sequence[Node]) -> Any:
        """Bind each result to its node. A result that has no node is refused if the model uses it."""
        for tensor, node in itertools.zip_longest(tensors_in(result), [nodes] if isinstance(nodes, Node) else nodes):
            if tensor is None:
                break
            obstacle = Obstacle(self._tape.origin, "a use of its additional results")
            node = (
                _like(node, tensor.shape, tensor.dtype)
                if node
                else Node(REFUSED, (), tuple(tensor.shape), tensor.dtype, {"obstacle": obstacle})
            )
            if node.data is None:
                self._memory.bind(tensor, stamp(node, self._tape.origin))
        return result

    def _bind_view(self, view: Tensor, parent: Tensor, rule: Derive, *, is_free: bool) -> None:
        shape, dtype, origin = view.shape, view.dtype, self._tape.origin

        def derive(x: Node) -> Node:
            x.origin = x.origin or origin
            return stamp(_like(rule(x), shape, dtype), origin)

        def put_back(new: Node, whole: Node) -> Node:
            return stamp(views.put_back(derive, new, whole), self._tape.origin)

        self._memory.bind_view(view, parent, derive, put_back, is_free=is_free)
        if self._memory.is_traced(view):
            self._memory.read(view)  # record the view's guards even if nothing reads the view

    def _write(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Record an in-place op as its out-of-place version, followed by a copy."""
        others = {name: arg for name, arg in kwargs.items() if name != "out"}
        target: Tensor = kwargs.get("out", args[0])
        if op is aten.copy_.default:
            source = args[1]
        else:
            source = self._inside(op.overloadpacket if "out" in kwargs else _functional(op), *args, **others)
        node = make.cast(self._memory.read(source), target.dtype)
        if "out" in kwargs and target.shape != source.shape:
            self._memory.bind(target.resize_(source.shape), stamp(node, self._tape.origin))
        elif is_free(shape := self._tape.shape_of(target)) or target.numel():
            node = make.reshape(node, node.shape[max(node.rank - len(shape), 0) :])
            self._memory.write(
                target, stamp(make.expand(node, make.broadcast_shape(shape, node.shape)), self._tape.origin)
            )
        return target.copy_(source)


def _like(node: Node, shape: Sequence[int], dtype: torch.dtype) -> Node:
    """Give a rule's node the dtype, and the shape if that is fixed, that the op's result has on the example."""
    if not is_free(node.shape):
        return make.reshape(make.cast(node, dtype), shape)
    if example(node.shape) != tuple(shape):
        raise Limit("", node.shape)
    return make.cast(node, dtype)


def _no_size(*_: Any) -> Size:
    raise Limit(SIZED_BY_VALUES)


def _functional(op: OpOverload) -> Any:
    name = op._schema.name.partition("::")[2]
    twin = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if not hasattr(aten, twin) or twin in ("resize", "set"):
        raise Limit("it changes a tensor's memory in place")
    return getattr(aten, twin)


class _WithoutReads(TorchFunctionMode):
    """Refuses reads of a tensor that bypass the ops, such as `tolist`. They would bake in the example's values."""

    def __init__(self, is_traced: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_traced = is_traced

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        makes_tensor = function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor)
        reads = makes_tensor or function in (Tensor.numpy, Tensor.tolist)
        if reads and any(isinstance(x, StandIn) or self._is_traced(x) for x in tensors_in(args)):
            raise Limit(READS_VALUES)
        return function(*args, **kwargs or {})
