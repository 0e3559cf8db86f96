"""Run a module on real tensors, and write down as a graph what it does with those that depend on its inputs.

Sizes and Python's control flow are thereby fixed, and all that depends only on weights is folded. Python code that
reads a value from such a tensor is refused, since the graph would hold only for the example.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.decompositions import DECOMPOSITIONS
from unjit.converter.targets.lowering.graph import Graph, Limit, Node, in_order
from unjit.converter.targets.lowering.memory import Memory
from unjit.converter.targets.lowering.rules import RULES, SIZE_ONLY, VIEWS, picked
from unjit.converter.values import error_line

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS_VALUES = "Python code that depends on the values in a tensor"


def capture(function: nn.Module, model: nn.Module, example: Sequence[Tensor]) -> Graph:
    """`function` takes and returns tensors. Its ops are said to come from the submodules of `model`."""
    recorder = _Recorder()
    inputs = [Node("input", (), tuple(x.shape), x.dtype) for x in example]
    # In inference mode, ops such as `linear` and `lstm` arrive whole.
    with torch.inference_mode(), _following(model, recorder.modules), _as_if_compiling():
        arguments = [x.clone() for x in example]
        for argument, node in zip(arguments, inputs, strict=True):
            recorder.bind(argument, node)
        try:
            with recorder, _Numbers(recorder) as numbers:
                results = function(*arguments)
            outputs = [recorder.memory.read(result) for result in results]
        except Limit as limit:
            recorder.refuse(str(limit))
        except Exception as error:
            recorder.refuse(_READS_VALUES if numbers.handed_out else error_line(error)[:200])
    if recorder.obstacles:
        raise refusal("this target", recorder.obstacles)
    return Graph(inputs, outputs, recorder.peak)


def refusal(target: str, obstacles: Sequence[tuple[str, str, str]]) -> UnsupportedError:
    """Each obstacle is a torch op, its module, and the case of it that is missing. One line stands for each kind."""
    modules: dict[tuple[str, str], dict[str, None]] = {}
    for op, module, case in obstacles:
        modules.setdefault((op, case), {})[module or "the model itself"] = None
    lines = [
        f"{op} in {next(iter(places))}{f' and {len(places) - 1} more' * (len(places) > 1)}{f': {case}' * bool(case)}"
        for (op, case), places in modules.items()
    ]
    return UnsupportedError(f"the model uses what unjit cannot write for {target}", *lines)


@contextmanager
def _as_if_compiling() -> Iterator[None]:
    """The pad helper of a model.py then takes plain steps."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextmanager
def _following(model: nn.Module, stack: list[str]) -> Iterator[None]:
    """Keep the paths of the modules that are running on the stack."""

    def leave(*_: Any) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: stack.append(path)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.memory = Memory()
        self.modules = [""]
        self.obstacles: list[tuple[str, str, str]] = []
        self.peak = 0.0
        self._ops: list[OpOverload] = []  # the model's own, then those that it is being taken apart into

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, for seconds

    @property
    def origin(self) -> tuple[str, str]:
        return self._ops[0]._schema.name if self._ops else "forward", self.modules[-1]

    def refuse(self, case: str) -> None:
        self.obstacles.append((*self.origin, case))

    def bind(self, tensor: Tensor, node: Node) -> None:
        self.memory.bind(tensor, self._stamped(node))
        if tensor.is_floating_point() and tensor.numel():
            self.peak = max(self.peak, float(tensor.float().abs().nan_to_num(0, 0).max()))

    def _stamped(self, node: Node) -> Node:
        for new in in_order([node], skip=lambda node: node.origin is not None):
            new.origin = self.origin
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._ops.append(op)
        try:
            return self._record(op, args, kwargs)
        except Limit as limit:
            if len(self._ops) > 1:
                raise
            self.refuse(str(limit))  # and go on, to name all the obstacles at once
            result = op(*args, **kwargs)
            for tensor in _tensors(result):
                self.bind(tensor, Node("input", (), tuple(tensor.shape), tensor.dtype))
            return result
        finally:
            self._ops.pop()

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        name = op._schema.name.removeprefix("aten::")
        is_traced = name not in SIZE_ONLY and any(map(self.memory.is_traced, _tensors((args, kwargs))))
        if torch.Tag.inplace_view in op.tags:
            with self:
                self.memory.become(args[0], _functional(op)(*args, **kwargs))
            return op(*args, **kwargs)
        if not (is_traced or op.is_view or torch.Tag.nondeterministic_seeded in op.tags):
            if op._schema.is_mutable:
                self.memory.forget_constants()
            return op(*args, **kwargs)
        if op._schema.is_mutable and name.endswith("_"):
            return self._write(op, args, kwargs)
        if name in DECOMPOSITIONS:
            result = self._instead(op, lambda: DECOMPOSITIONS[name](*_positional(op, args, kwargs)), args, kwargs)
            if result is not NotImplemented:
                return result
        if name in RULES and is_traced:
            result = op(*args, **kwargs)
            given = pytree.tree_map_only(Tensor, self.memory.read, _positional(op, args, kwargs))
            if (nodes := RULES[name](result, *given)) is not NotImplemented:
                for tensor, node in zip(_tensors(result), pytree.tree_leaves(nodes), strict=True):
                    self.bind(tensor, ops.reshape(ops.cast(node, tensor.dtype), tensor.shape))
                return result
        if op.has_kernel_for_dispatch_key(_COMPOSITE) and name not in VIEWS:
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.is_view and op.namespace == "aten":
            return self._view(op, name, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Limit("random numbers")
        if not op._schema.is_mutable and self._ops.count(op) < 3:
            parts = getattr(op, "impl_aten", None) or decomposition_table.get(op)
            if (
                parts
                and (result := self._instead(op, lambda: parts(*args, **kwargs), args, kwargs)) is not NotImplemented
            ):
                return result
        raise Limit(_READS_VALUES if torch.Tag.data_dependent_output in op.tags else "")

    def _instead(self, op: OpOverload, parts: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Record other ops. The model gets the op's own result, whose strides it may rely on."""
        with self:
            same = parts()
        if same is NotImplemented or op.is_view:
            return same
        result = op(*args, **kwargs)
        for tensor, twin in zip(_tensors(result), _tensors(same), strict=False):
            if self.memory.is_traced(twin):
                self.bind(tensor, ops.reshape(ops.cast(self.memory.read(twin), tensor.dtype), tensor.shape))
        return result

    def _write(self, op: OpOverload, args: Any, kwargs: Any) -> Tensor:
        """Any op in place is its functional twin, followed by a copy."""
        target: Tensor = args[0]
        if op is torch.ops.aten.copy_.default:
            source = args[1]
        else:
            with self:
                source = _functional(op)(*args, **kwargs)
        node = ops.expand(ops.cast(self.memory.read(source), target.dtype), target.shape)
        self.memory.write(target, self._stamped(node))
        return target.copy_(source)

    def _view(self, op: OpOverload, name: str, args: Any, kwargs: Any) -> Any:
        result, parent, origin = op(*args, **kwargs), args[0], self.origin
        if not isinstance(result, Tensor) or result.dtype != parent.dtype or name == "as_strided":
            if self.memory.is_traced(parent):
                raise Limit("")
            return result
        shape, rest = tuple(result.shape), _positional(op, args, kwargs)[1:]

        def derive(x: Node) -> Node:
            node = VIEWS[name](shape, x, *rest) if name in VIEWS else picked(x, lambda at: op(at, *args[1:], **kwargs))
            for new in in_order([node], skip=lambda node: node is x):
                new.origin = origin
            return node

        if result is not parent:
            self.memory.bind_view(result, parent, derive)
        return result


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _positional(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """All the arguments in the order of the schema, defaults included."""
    return [*args, *(kwargs.get(arg.name, arg.default_value) for arg in op._schema.arguments[len(args) :])]


def _functional(op: OpOverload) -> Any:
    name = op._schema.name.partition("::")[2]
    twin = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if not hasattr(torch.ops.aten, twin) or twin in ("resize", "set"):
        raise Limit("")
    return getattr(torch.ops.aten, twin)


@dataclass(eq=False)
class _Number:
    """An item of `tolist()`. It is good for nothing but the amount of a pad."""

    node: Node
    value: int

    def __eq__(self, other: object) -> bool:
        raise Limit(_READS_VALUES)

    def __bool__(self) -> bool:
        raise Limit(_READS_VALUES)

    __hash__ = object.__hash__


def _copies_values(function: Any, args: Any) -> bool:
    """These read a tensor's memory without going through an op."""
    return function is Tensor.numpy or (function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor))


class _Numbers(TorchFunctionMode):
    """Sees `tolist`, which is no op, and the pads whose amounts come from it."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._padded: list[Tensor] = []
        self.handed_out = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, memory = kwargs or {}, self._recorder.memory
        if self._padded and any(x is padded for x in _tensors((args, kwargs)) for padded in self._padded):
            raise Limit("a pad by amounts from a tensor, whose result is not just returned")
        if _copies_values(function, args) and any(map(memory.is_traced, _tensors(args))):
            raise Limit(_READS_VALUES)
        if function is Tensor.tolist and memory.is_traced(args[0]):
            if args[0].dim() != 1:
                raise Limit(_READS_VALUES)
            self.handed_out = True
            with _disable_current_modes():
                node = memory.read(args[0])
                return [_Number(ops.narrow(node, 0, at, at + 1), value) for at, value in enumerate(args[0].tolist())]
        if function is F.pad and any(isinstance(amount, _Number) for amount in args[1]):
            with _disable_current_modes():
                return self._pad(*args, **kwargs)
        return function(*args, **kwargs)

    def _pad(self, x: Tensor, amounts: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
        if mode != "constant":
            raise Limit(f"a {mode} pad by amounts from a tensor")
        result = F.pad(x, [getattr(amount, "value", amount) for amount in amounts], value=value)
        full = [*amounts, *[0] * (2 * x.dim() - len(amounts))]
        nodes = [ops.reshape(ops.cast(getattr(amount, "node", amount), torch.int64), [1]) for amount in full]
        by_axis = ops.concat([node for axis in reversed(range(x.dim())) for node in nodes[2 * axis : 2 * axis + 2]], 0)
        node = ops.pad_by(self._recorder.memory.read(x), ops.reshape(by_axis, [-1, 2]), value or 0, result.shape)
        node.origin = "aten::pad", self._recorder.modules[-1]
        self._recorder.memory.bind(result, node)
        self._padded.append(result)
        return result
