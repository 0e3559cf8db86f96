"""Records each op that depends on the inputs without decomposing it, for formats that have torch's ops and layers.

An op becomes a `call` node, which holds the IR's `op` and its `args`, and each of its results becomes a `result` node.
No shape rules are used: an axis is a free size where the examples differ. Examples may also agree by chance, so when
the model reads a size that could depend on a free one, that size is always made free.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from unjit.passes.analysis.effects import Effects
from unjit.passes.analysis.interpreter import Interpreter
from unjit.passes.ir import Module, Op, Value, builtins, traits
from unjit.passes.ir.limit import READS_VALUES, Limit
from unjit.passes.ir.sizes import (
    example,
    is_free,
    leaves_in,
)
from unjit.passes.ir.types import Instance, Member
from unjit.passes.lower.tape import Tape, changed, shares_memory, tensors_in
from unjit.passes.ops import is_uneven
from unjit.passes.small.graph import Node, Shape

# Decides whether a module's call is kept as one node. It gets the module, a function that runs it, and the arguments.
# It returns what the writer needs to know about the module, or None to enter the call.
Keeper: TypeAlias = Callable[[Module, Callable[[dict[str, Any]], list[Any]], dict[str, Any]], Any]
Seen: TypeAlias = dict[Value, list[Any]]  # on one example, a value's sizes or number each time it was computed

_SAME_VALUES = re.compile(r"contiguous|detach|alias|lift_fresh|resolve_conj|resolve_neg|to|cpu|positive|\w*dropout")
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")


def observed(effects: Effects, run: Callable[[Interpreter, Sequence[Tensor]], Any], inputs: Sequence[Tensor]) -> Seen:
    seen: Seen = defaultdict(list)

    def note(value: Value, found: Any) -> None:
        seen[value].append([tuple(x.shape) for x in tensors_in(found)] or found)

    run(Interpreter(effects, note), [x.clone() for x in inputs])
    return seen


class Whole:
    def __init__(self, tape: Tape, effects: Effects, others: Sequence[Seen], keeper: Keeper) -> None:
        self._tape, self._memory, self._effects, self._others, self._keeper = tape, tape.memory, effects, others, keeper
        self._turns: Counter[Op] = Counter()
        self._asked: dict[Node, Shape] = {}

    def shape_of(self, tensor: Tensor) -> Shape:
        node = self._memory.read(tensor)
        if node.op != "result" or not node.inputs[0]["is_free"]:
            return node.shape
        if node not in self._asked:
            self._asked[node] = tuple(
                size if is_free(size) else self._tape.reading(node, axis, [int(size)] * self._tape.guards.examples)
                for axis, size in enumerate(node.shape)
            )
        return self._asked[node]

    def gathered(self, results: Any) -> Node:
        return self._call("results", {"results": results})

    def module(self, op: Op, args: dict[str, Any]) -> Sequence[Any] | None:
        seen, run = self._next(op), partial(Interpreter(self._effects).call, op.callee)
        if not isinstance(op.callee.owner, Module) or not self._is_traced(args):
            return None
        if (kept := self._keeper(op.callee.owner, run, example(args))) is None:
            return None
        call, results = self._call("module", args, kept=kept), run(example(args))
        self._bind(call, results, seen)
        return results

    def numbers_in(self, op: Op, tensor: Tensor) -> Any:
        if op.kind == "prim::ToList":
            raise Limit("a list that is read from a tensor")
        value = {"int": int, "float": float, "bool": bool}.get(op.result.type.name, lambda x: x)(tensor.item())
        return self._number(op, {"self": tensor}, value, self._next(op))

    def tensor_op(self, op: Op, args: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        seen, written, name = self._next(op), traits.written_arguments(op.kind), traits.base_of(op.kind)
        subject, short = next(iter(args.values()), None), name.partition("::")[2].rstrip("_")
        if traits.is_random(op.kind) and all(args.get(switch, True) for switch in traits.SWITCHES):
            raise Limit("random numbers, which cannot be verified")
        if op.layer and "quantized" in op.layer.class_name:
            raise Limit("a quantized layer")
        if written and not _SAME_VALUES.fullmatch(short):
            return self._write(op, args, run)
        result = run(example(args))
        if builtins.only_moves_items(op.kind):  # a tensor that is picked from a container by a tensor's value
            result = result.clone()
        if not tensors_in(result):
            return self._number(op, args, result, seen) if _reads_values(op) and self._is_traced(args) else result
        if any(x.layout != torch.strided or x.is_quantized or x.is_nested for x in tensors_in(result)):
            raise Limit("a quantized or sparse tensor")
        if isinstance(subject, Tensor) and self._keeps_values(short, args, result):
            if shares_memory(result, subject):
                return subject
            if self._memory.is_traced(subject):
                self._memory.bind(result, self._memory.read(subject))
        elif isinstance(subject, Tensor) and any(shares_memory(x, subject) for x in tensors_in(result)):
            self._bind_views(op, args, result, seen)
        elif self._is_traced(args):
            self._bind(self._call(op.kind, args, op=op), result, seen)
        return result

    def _number(self, op: Op, args: dict[str, Any], value: Any, seen: Sequence[Any]) -> Any:
        if type(value) not in (int, float, bool):
            raise Limit(READS_VALUES)
        call = self._call(op.kind, args, op=op)
        if not call["from_data"] and not call["is_free"] and all(each == [value] for each in seen):
            return value
        call.attrs["results"] = [node := Node("result", (call,), (), torch.float64, {"at": 0, "is_number": True})]
        return self._tape.value(node, [value, *(each[0] for each in seen)], from_data=call["from_data"])

    def _next(self, op: Op) -> list[list[Any]]:
        """The op's results on each of the other examples, for the same execution of the op."""
        turn = self._turns[op]
        self._turns[op] += 1
        return [[each for value in op.results for each in _listed(seen[value][turn])] for seen in self._others]

    def _is_traced(self, args: Any) -> bool:
        return is_free(args) or any(map(self._memory.is_traced, tensors_in(args)))

    def _call(self, kind: str, args: Mapping[str, Any], **attrs: Any) -> Node:
        sources: list[Node] = []

        def read(value: Any) -> Any:
            if isinstance(value, Instance | Member):
                raise Limit("an object or a member of an enum")
            if isinstance(value, Tensor | Node):
                sources.append(value := value if isinstance(value, Node) else self._memory.read(value))
            return value

        args = changed(read, dict(args))
        leaves = leaves_in([args, [x.shape for x in sources]])
        earlier = [x.inputs[0] for x in sources if x.op == "result"]
        by_values = any(leaf.from_data for leaf in leaves)
        attrs |= {
            "kind": kind,
            "args": args,
            "from_data": by_values or any(x.op == "input" for x in sources) or any(x["from_data"] for x in earlier),
            "is_free": bool(leaves) or any(x["is_free"] for x in earlier),
            "is_uneven": by_values or _is_uneven(kind, args),
        }
        return Node("call", tuple(sources), (), torch.bool, attrs, self._tape.origin)

    def _results(self, call: Node, likes: Sequence[tuple[Shape, torch.dtype]], seen: Sequence[Any]) -> list[Node]:
        call.attrs["results"] = results = [
            Node("result", (call,), *like, {"at": at}, call.origin) for at, like in enumerate(likes)
        ]
        for at, node in enumerate(results):
            shapes = [node.shape, *([x for x in each if isinstance(x, tuple)][at] for each in seen)]
            if len(set(map(len, shapes))) > 1:
                raise Limit("a result whose number of axes depends on the inputs")
            for axis, lengths in enumerate(zip(*shapes, strict=True)):
                if call["is_uneven"] or len(set(lengths)) > 1:
                    self._tape.free(node, axis, lengths, from_data=call["is_uneven"])
        return results

    def _bind(self, call: Node, result: Any, seen: Sequence[Any]) -> None:
        tensors = tensors_in(result)
        if any(sum(isinstance(x, tuple) for x in each) != len(tensors) for each in seen):
            raise Limit("a list whose length depends on the inputs")
        for tensor, node in zip(
            tensors, self._results(call, [(tuple(x.shape), x.dtype) for x in tensors], seen), strict=True
        ):
            self._memory.bind(tensor, node)

    def _bind_views(self, op: Op, args: dict[str, Any], result: Any, seen: Sequence[Any]) -> None:
        (first, subject), *rest = args.items()
        others, origin = self._call("", dict(rest))["args"], self._tape.origin
        likes = [(tuple(x.shape), x.dtype) for x in tensors_in(result)]

        @cache
        def siblings(parent: Node) -> list[Node]:
            return self._results(
                replace(self._call(op.kind, {first: parent, **others}, op=op), origin=origin), likes, seen
            )

        for at, view in enumerate(tensors_in(result)):
            if view is not subject:
                derive = partial(lambda at, parent: siblings(parent)[at], at)
                is_free_view = self._is_traced(dict(rest))
                self._memory.bind_view(view, subject, derive, partial(self._put_back, op, others), is_free=is_free_view)

    def _like(self, like: Node, kind: str, args: Mapping[str, Any], **attrs: Any) -> Node:
        call = self._call(kind, args, **attrs)
        call.attrs["results"] = [Node("result", (call,), like.shape, like.dtype, {"at": 0}, call.origin)]
        return call["results"][0]

    def _put_back(self, op: Op, args: dict[str, Any], new: Node, whole: Node) -> Node:
        name = traits.base_of(op.kind).removeprefix("aten::")
        if name in ("slice", "select"):
            return self._like(whole, f"aten::{name}_scatter", {"self": whole, "src": new, **args})
        if name in _RESHAPES:
            return self._like(whole, "aten::reshape_as", {"self": new, "other": whole})
        if name == "permute":
            order = [axis % whole.rank for axis in args["dims"]]
            args = {"dims": [order.index(axis) for axis in range(whole.rank)]}
        elif name not in ("t", "transpose"):
            raise Limit(f"a write through a view that aten::{name} made")
        return self._like(whole, op.kind, {"self": new, **args})

    def _write(self, op: Op, args: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        target, name = args.get("self"), re.sub(r"::__i(\w+__)$", r"::__\1", traits.base_of(op.kind))
        twin = name if name.endswith("__") else name.removesuffix("_")
        if not self._is_traced(args):
            self._memory.forget_constants()
            return run(args)
        if traits.written_arguments(op.kind) != ("self",) or not isinstance(target, Tensor):
            raise Limit("a write to another argument than its first")
        if traits.reshapes_in_place(op.kind):
            self._turns[op] -= 1
            call, result = self._call(twin, args, op=op), run(example(args))
            self._bind(call, result, self._next(op))
            return result
        old, source = self._memory.read(target), args.get("src", target)
        is_whole = twin == "aten::copy" and (self._tape.shape_of(source), source.dtype) == (old.shape, old.dtype)
        self._memory.write(target, self._memory.read(source) if is_whole else self._like(old, twin, args, op=op))
        return run(example(args))

    def _keeps_values(self, name: str, args: dict[str, Any], result: Any) -> bool:
        subject, by = next(iter(args.values())), args.get("other")
        if not isinstance(result, Tensor) or result.dtype != subject.dtype:
            return False
        if name == "slice":
            return not args["start"] and args["end"] is None and args["step"] == 1
        # Fuse_attention's check for masked rows.
        if name == "div" and isinstance(by, Tensor) and by.dtype == torch.bool:
            return not self._memory.is_traced(by) and bool(by.all()) and subject.shape == result.shape
        return bool(_SAME_VALUES.fullmatch(name))


def _listed(found: Any) -> list[Any]:
    return found if isinstance(found, list) else [found]


def _reads_values(op: Op) -> bool:
    """For an op without tensor results: whether it reads tensor values, and not just a dtype or a device."""
    return traits.has_tag(op.kind, torch.Tag.data_dependent_output)


def _is_uneven(kind: str, args: Mapping[str, Any]) -> bool:
    if kind == "aten::index.Tensor":
        return any(index and index.dtype == torch.bool and index.data is None for index in args["indices"])
    return "::" in kind and is_uneven(kind)
