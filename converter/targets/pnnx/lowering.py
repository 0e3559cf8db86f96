"""Follow the IR through example calls, and note as nodes all that depends on the inputs.

The rest is computed on the way: constants, sizes on which the examples agree, and branches and loops on those.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.pnnx.attention import as_attention
from unjit.converter.targets.pnnx.builder import Builder, InexpressibleError, name_nodes
from unjit.converter.targets.pnnx.expressions import fused
from unjit.converter.targets.pnnx.graph import INPUT, OUTPUT, Graph, Node, without_dead_nodes
from unjit.converter.targets.pnnx.layers import as_layer, with_padding_modes
from unjit.converter.targets.pnnx.operators import Args, form_of, form_of_builtin, formula
from unjit.converter.targets.pnnx.symbols import (
    Form,
    Symbol,
    View,
    is_constant,
    is_instance,
    map_items,
    sample_of,
    symbols_in,
)
from unjit.converter.values import is_ordinary, map_tensors, tensors
from unjit.passes.analysis.effects import SMALL, Effects
from unjit.passes.analysis.interpreter import CannotRunError, Interpreter
from unjit.passes.analysis.standard_layers import layer_class
from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Program, Value, builtins, traits
from unjit.passes.ir.types import Instance

_METADATA = re.compile(r"dim|dtype|device|layout|type|element_size|requires_grad|is_(?!nonzero)\w+")
_SAME_VALUES = re.compile(r"contiguous|detach|alias|lift_fresh|resolve_conj|resolve_neg|to|cpu|positive|\w*dropout")
_UNEVEN = traits.names("argwhere nonzero_numpy unique_dim unique_consecutive _unique _unique2")
_BOOKKEEPING = ("prim::Unpack", "prim::Print", "aten::warn", "prim::SetField")
_NEVER_COMPUTE = ("prim::GetAttr", "prim::GetField", "prim::CreateObject", "prim::Uninitialized", SMALL)
_KEYS = (
    "key",
    "keys",
    "idx",
    "i",
    "n",
    "start",
    "end",
    "step",
)  # the arguments that say where an item of a container is
_GRAPH_TYPES = ("Tensor", "int", "float", "complex", "bool", "number")
_LONGEST_LOOP = 10_000


class Lowering:
    """`kept_modules` are classes whose instances each become one node. `modules` then says how to run those."""

    def __init__(self, program: Program, kept_modules: Collection[str] = ()) -> None:
        self.modules: dict[Node, Callable[..., Any]] = {}
        self._program = program
        self._kept = {
            module: (name, _weights_of(module))
            for module in program.root.walk()
            if module.parent and (name := module.class_name.removeprefix("__torch__.")) in kept_modules
        }
        self._builder = Builder()
        self._stored: dict[Attribute, Any] = {}
        self._place = program.root

    @property
    def kept_classes(self) -> set[str]:
        return {name for name, _ in self._kept.values()}

    def lower(self, calls: Sequence[tuple[Any, ...]], written: Sequence[int]) -> Graph:
        """The arguments at the positions `written` become further outputs."""
        self._interpreter, self._count = Interpreter(Effects(self._program)), len(calls)
        columns = zip(*map(tensors, calls), strict=True)
        args = map_tensors(lambda _: Symbol([each.clone() for each in next(columns)], from_data=True), calls[0])
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                for symbol in symbols_in(args):
                    self._builder.define(Form(INPUT), [symbol])
                forward = self._program.root.methods["forward"]
                results = self._call(forward, dict(zip(forward.keywords, args, strict=False)))
                for result in (*results, *symbols_in([args[index] for index in written])):
                    self._builder.add(Form(OUTPUT, inputs=[self._builder.result_operand(result)]), [])
        except (InexpressibleError, CannotRunError) as error:
            place = self._place.path or "the model itself"
            raise UnsupportedError("a pnnx graph cannot express this model", f"{error} in {place}") from None
        graph = fused(without_dead_nodes(with_padding_modes(self._builder.graph)))
        name_nodes(graph)
        return graph

    def _call(self, method: Method, args: Args) -> list[Any]:
        outer = self._place
        self._place = method.owner if isinstance(method.owner, Module) else outer
        given = {**self._constants(method.defaults), **args}
        results = self._block(method.body, [given[name] for name in method.keywords], {})
        self._place = outer
        return results

    def _block(self, block: Block, args: Sequence[Any], values: dict[Value, Any]) -> list[Any]:
        values.update(zip(block.params, args, strict=True))
        for op in block.ops:
            results = self._op(op, {name: self._read(arg, values) for name, arg in op.args.items()}, values)
            values.update(zip(op.results, results, strict=True))
        return [self._read(result, values) for result in block.results]

    def _read(self, arg: Arg, values: dict[Value, Any]) -> Any:
        if isinstance(arg, Value):
            return values[arg]
        if isinstance(arg, Attribute):
            if arg not in self._stored:
                self._stored[arg] = self._constants(arg.value, arg.path)
            return self._stored[arg]
        return [self._read(item, values) for item in arg] if type(arg) is tuple else arg

    def _constants(self, value: Any, name: str = "") -> Any:
        if isinstance(value, Tensor):
            return Symbol([value.detach()] * self._count, constant=True, name=name)
        return map_items(lambda item: self._constants(item, name), value)

    def _op(self, op: Op, args: Args, values: dict[Value, Any]) -> Sequence[Any]:
        match op.kind:
            case "prim::Call":
                return self._module(op.callee, args)
            case "prim::If":
                is_check = any(inner.kind == "prim::RaiseException" for block in op.blocks for inner in block.ops)
                return self._block(op.blocks[0 if self._decided(args["condition"], is_check) else 1], [], values)
            case "prim::With":
                return self._block(op.blocks[0], [None] * len(op.blocks[0].params), values)
            case "prim::Loop":
                condition, carried = args["condition"], args["carried"]
                for index in itertools.count() if args["trips"] is None else range(self._decided(args["trips"])):
                    if not self._decided(condition):
                        break
                    if index == _LONGEST_LOOP:
                        raise InexpressibleError(f"a loop of more than {_LONGEST_LOOP:,} rounds")
                    condition, *carried = self._block(op.blocks[0], [index, *carried], values)
                return list(carried)
            case "prim::SetAttr":
                self._stored[op.args["attribute"]] = args["value"]
                return []
            case "prim::IsInstance":
                return [any(is_instance(sample_of(args["self"]), type) for type in op.args["types"])]
        if op.kind in _BOOKKEEPING or _only_moves(op, args):
            keys = {name: self._key(op, arg) for name, arg in args.items() if name in _KEYS}
            if traits.base_of(op.kind) == "aten::dict" and isinstance(pairs := args.get("inputs"), list):
                keys = {"inputs": [(self._key(op, key), item) for key, item in pairs]}
            return self._interpreter.run_op(op, args | keys, {})
        if builtins.is_builtin(op.kind) and not _METADATA.fullmatch(traits.base_of(op.kind).partition("::")[2]):
            if is_constant(args) and not any(result.type.name == "Tensor" for result in op.results):
                return self._known(op, args)
            if traits.written_arguments(op.kind) or [result.type.name in _GRAPH_TYPES for result in op.results] != [
                True
            ]:
                raise InexpressibleError(f"{traits.base_of(op.kind)} of values that depend on the inputs")
        if traits.is_size_query(op.kind) and (answer := self._size(op.kind, *args.values())) is not None:
            return [answer]
        results = self._computed(op, args)
        return [results] if len(op.results) == 1 else results or []

    def _known(self, op: Op, args: Args) -> Sequence[Any]:
        """Run a built-in that the inputs have no part in."""
        if any(symbols_in(args)) and traits.written_arguments(op.kind):
            raise InexpressibleError(f"{traits.base_of(op.kind)} of a list of tensors")
        return self._constants(self._interpreter.run_op(op, sample_of(args) if any(symbols_in(args)) else args, {}))

    def _key(self, op: Op, key: Any) -> Any:
        """A tensor is a key by its identity, and so is its symbol."""
        if isinstance(key, list):
            return [self._key(op, each) for each in key]
        if not isinstance(key, Symbol) or key.is_tensor:
            return key
        if key.from_data or len(set(key.samples)) > 1:
            raise InexpressibleError(f"{traits.base_of(op.kind)} with a key or a position that depends on the inputs")
        return key.samples[0]

    def _decided(self, value: Any, is_check: bool = False) -> Any:
        if not isinstance(value, Symbol):
            return value
        if (value.from_data and not is_check) or len(set(value.samples)) > 1:
            raise InexpressibleError("a branch or a loop that depends on the inputs")
        return value.samples[0]

    def _size(self, kind: str, tensor: Symbol, dim: Any = 0) -> Any:
        """The answer to a question about a tensor's sizes, or None if it is left to the op itself."""

        def size(axis: int) -> Any:
            if tensor.sizes[axis] is not None:
                return tensor.sizes[axis]
            symbol = Symbol([sample.size(axis) for sample in tensor.samples], from_data=tensor.irregular)
            self._builder.define(formula("size(@0,@1)", tensor, axis), [symbol])
            return symbol

        if kind in ("aten::size.int", "aten::len.Tensor"):
            return size(self._decided(dim))
        if kind in ("aten::size", "prim::shape"):
            return [size(axis) for axis in range(len(tensor.sizes))]
        return tensor.samples[0].numel() if kind == "aten::numel" and None not in tensor.sizes else None

    def _module(self, method: Method, args: Args) -> Sequence[Any]:
        module = method.owner
        if not isinstance(module, Module) or is_constant(args):
            return self._call(method, args)
        run = partial(self._interpreter.call, method)
        if module in self._kept:
            results = self._symbols(self._samples(run, args), args)
            name, weights = self._kept[module]
            form = Form(name, inputs=list(args.values()), weights=weights, name=module.path)
            node = self._builder.define(form, list(symbols_in(results)))
            self.modules[node] = lambda *given: list(tensors(run(dict(zip(args, given, strict=True)))))
            return results
        if module.short_class_name == "MultiheadAttention":
            results = self._symbols(self._samples(run, args), args)
            if found := as_attention(module, _weights_of(module), list(symbols_in(args)), list(symbols_in(results))):
                self._builder.define(*found)
                return results
        return self._call(method, args)

    def _samples(self, run: Callable[[Args], Any], args: Args) -> list[Any]:
        return [run(sample_of(args, example)) for example in range(self._count)]

    def _symbols(self, samples: Sequence[Any], args: Args, irregular: bool = False) -> Any:
        """What stands for a result, given its value in each example."""
        first, read = samples[0], list(symbols_in(args))
        if isinstance(first, dict | Instance):
            raise InexpressibleError("a dict or an object as the result of a module that is kept whole")
        if isinstance(first, tuple | list):
            if any(len(sample) != len(first) for sample in samples):
                raise InexpressibleError("a list whose length depends on the inputs")
            items = (self._symbols(column, args, irregular) for column in zip(*samples, strict=True))
            return list(items) if isinstance(first, list) else tuple(items)
        constant = is_constant(args)
        if first is None or (constant and not isinstance(first, Tensor)):
            return first
        irregular |= any(each.irregular if each.is_tensor else each.from_data for each in read)
        return Symbol(list(samples), constant, any(each.root.from_data for each in read), irregular)

    def _computed(self, op: Op, args: Args) -> Any:
        qualified, written = traits.base_of(op.kind), traits.written_arguments(op.kind)
        name, run = qualified.partition("::")[2], partial(self._interpreter.compute, op)
        subject = next(iter(args.values()), None)
        if traits.is_random(op.kind) and all(args.get(switch, True) for switch in traits.SWITCHES):
            raise InexpressibleError(f"{qualified}, whose random values cannot be verified,")
        if op.layer and "quantized" in op.layer.class_name:
            raise InexpressibleError(f"the quantized layer {op.layer.path}")
        if op.kind == "prim::ToList" and not is_constant(args):
            raise InexpressibleError("a list that is read from a tensor")
        if _METADATA.fullmatch(name) and op.results and op.results[0].type.name != "Tensor":
            return run(sample_of(args))
        if written and not (name.endswith("dropout_") or name == "detach_"):
            if written != ("self",) or not isinstance(subject, Symbol):
                raise InexpressibleError(op.kind)
            return self._write(op, subject, args)
        samples = self._samples(run, args)
        if not all(map(is_ordinary, tensors(samples[0]))):
            raise InexpressibleError(f"{qualified}, which gives a quantized or sparse tensor,")
        result = self._symbols(samples, args, _is_uneven(op.kind, args) and not is_constant(args))
        made = list(symbols_in(result))
        if not made:
            return result
        if _keeps_values(name, args, made[0]) and result.dtype == args[next(iter(args))].dtype:
            if _shares_memory(result, subject):
                return subject
            result.operand = None if result.constant else self._builder.operand(subject)
            return result
        form = self._form(op, qualified, args, made[0])
        if isinstance(subject, Symbol):
            for symbol in filter(partial(_shares_memory, subject), made):
                symbol.view = View(subject, name, args, form, made)
                if not is_constant(args):  # as in `table[: x.size(1)]`, a view of a constant need not be one
                    self._builder.operand(subject.root)
                    subject.root.constant = False
        if not is_constant(args):
            self._builder.define(form, made)
        return result

    def _write(self, op: Op, target: Symbol, args: Args) -> Symbol:
        run = partial(self._interpreter.compute, op)
        qualified = re.sub(r"::__i(\w+__)$", r"::__\1", traits.base_of(op.kind))
        qualified = qualified if qualified.endswith("__") else qualified.removesuffix("_")
        if is_constant(args):
            target.root.version, target.root.operand = target.root.version + 1, None
            self._samples(run, args)
        elif traits.reshapes_in_place(op.kind):
            args = args | {"self": Symbol(target.samples, operand=self._builder.operand(target))}
            self._samples(run, args)
            self._builder.define(form_of(qualified, args, target), [target])
        else:
            self._builder.write(target, self._form(op, qualified, args, target))
            target.root.from_data |= any(symbol.root.from_data for symbol in symbols_in(args))
            self._samples(run, args)
        return target

    def _form(self, op: Op, qualified: str, args: Args, result: Symbol) -> Form:
        if op.kind == "prim::CallPython":
            prefix = "F" if op.callee.__module__ == "torch.nn.functional" else "torch"
            return Form(f"{prefix}.{op.callee.__name__}", args)
        if op.kind == "prim::CallLayer" and op.layer and op.layer.recipe:
            cls, settings = op.layer.recipe
            masks = {key: arg for key, arg in args.items() if key.endswith("mask") and arg is not None}
            inputs = list(symbols_in([arg for key, arg in args.items() if key not in masks]))
            return Form(f"nn.{cls.__name__}", settings | masks, inputs, _weights_of(op.layer), op.layer.path)
        if builtins.is_builtin(op.kind):
            return form_of_builtin(qualified, args, result)
        function = form_of(qualified, args, result)
        module = op.layer or (self._place if layer_class(self._place) else None)
        layer = as_layer(qualified.removeprefix("aten::"), args, function, module)
        if layer and module:
            layer.name = module.path
        return layer or function


def _only_moves(op: Op, args: Args) -> bool:
    """Whether the op puts things into containers or takes them out, without looking at them."""
    if op.kind.endswith("Construct") or op.kind in _NEVER_COMPUTE:
        return True
    if not builtins.is_builtin(op.kind):
        return False
    first, *others = [*args.values(), None]
    if traits.base_of(op.kind) == "aten::__contains__":
        return isinstance(first, dict)
    # A node can pick one of several tensors.
    picks = op.kind in ("aten::__getitem__.t", "prim::TupleIndex") and isinstance(others[0], Symbol)
    return builtins.only_moves_items(op.kind) and not (picks and op.result.type.name == "Tensor")


def _keeps_values(name: str, args: Args, result: Symbol) -> bool:
    if name == "slice":
        return not args["start"] and args["end"] is None and args["step"] == 1
    if name == "div" and isinstance(by := args.get("other"), Symbol) and by.is_tensor and by.dtype == torch.bool:
        return is_constant(by) and bool(by.samples[0].all()) and args["self"].sizes == result.sizes  # no row is hidden
    return bool(_SAME_VALUES.fullmatch(name.rstrip("_")))


def _is_uneven(kind: str, args: Args) -> bool:
    """Whether the sizes of the result depend on the values in the arguments."""
    if kind == "aten::index.Tensor":
        return any(index.dtype == torch.bool and not is_constant(index) for index in symbols_in(args["indices"]))
    return (
        kind == "aten::where" or traits.base_of(kind) in _UNEVEN or traits.has_tag(kind, torch.Tag.dynamic_output_shape)
    )


def _shares_memory(first: Any, second: Any) -> bool:
    ours, theirs = first.samples[0], second.samples[0]
    return first.is_tensor and second.is_tensor and ours.untyped_storage() is theirs.untyped_storage()


def _weights_of(module: Module) -> dict[str, Tensor]:
    return {
        attribute.path.removeprefix(f"{module.path}."): attribute.value
        for below in module.walk()
        for attribute in below.attributes.values()
        if attribute.role in ("parameter", "buffer") and isinstance(attribute.value, Tensor)
    }
