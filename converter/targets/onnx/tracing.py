"""Make torch's tracer record all that it assumes about the free sizes, and nothing else.

It follows the example through every decision that depends on a size, and keeps a guard for each. The file is to check
these, so a guard that is missing makes it wrong, and one that is needless makes it reject sizes for no reason.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch.export._patches import _register_rnn_while_loop_decomposition
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import Max

from unjit.converter.targets.onnx.decompositions import resize_nearest
from unjit.converter.targets.onnx.sizes import Assumptions

aten = torch.ops.aten

# Ops, and Python functions of torch, whose questions about sizes change neither the graph nor a result's shape.
_IMMATERIAL = {
    *("contiguous", "reshape", "flatten", "view", "_unsafe_view", "copy_", "copy", "meta_copy_"),
    *("linear", "matmul", "scaled_dot_product_attention", "conv", "rms_norm"),
    *("is_contiguous", "_compute_stride", "_compute_scale", "_exec_fft"),
    *(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)),
}
_OP_IN_FRAME = {"__torch_function__": "func", "__torch_dispatch__": "func", "call_function": "target"}


class Traced(nn.Module):
    """Export this in place of the module, inside `recording`."""

    def __init__(self, module: nn.Module, assumptions: Assumptions) -> None:
        super().__init__()
        self.module, self._places = module, lambda: assumptions.places  # the exporter forbids changing an attribute

    def forward(self, *inputs: Tensor) -> Any:
        for number, x in enumerate(inputs):
            for axis, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt):
                    self._places()[size.node.expr] = number, axis
        with _Respelling():
            return self.module(*inputs)


@contextmanager
def recording(assumptions: Assumptions) -> Iterator[None]:
    evaluate = SymNode.evaluate

    def evaluated(node: SymNode, *args: Any, **kwargs: Any) -> Any:
        env, caller = node.shape_env, sys._getframe(1)
        assert env is not None
        names, count = _callers(caller), len(env.guards)
        is_demand = "expect_true" in names  # as opposed to a question
        if is_demand:
            is_needless = bool(names & {"_hinted_eq", "_is_contiguous_with_hinted_checks"})  # of a view's strides
        elif node.is_bool():
            # Torch's C++ keeps its shortcuts for sizes that are 1 or equal. The other way holds for those too.
            is_unequal = isinstance(node.expr, sympy.Ne if node.hint else sympy.Eq)
            is_needless = bool(names & _IMMATERIAL or (is_unequal and caller.f_locals.get("file")))
        else:
            is_needless = False  # the example's value goes into the graph
        with env.suppress_guards() if is_needless else nullcontext():
            result = evaluate(node, *args, **kwargs)
        is_the_models = "_squeeze" in names or not names & {"__torch_function__", "__torch_dispatch__"}
        for guard in env.guards[count:]:
            assumptions.conditions[guard.expr] = not is_demand and (is_the_models or isinstance(guard.expr, sympy.Eq))
        return result

    with ExitStack() as stack:
        stack.enter_context(
            mock.patch("torch.fx.experimental._config.backed_size_oblivious", True)
        )  # 1 is a size like any
        stack.enter_context(mock.patch.object(SymNode, "evaluate", evaluated))
        stack.enter_context(mock.patch("torch._meta_registrations.pooling_output_shape_pad_lr", _pooled_size))
        for op, rule in _SHAPE_RULES.items():
            stack.enter_context(_register_rnn_while_loop_decomposition(op, rule))  # which serves for any op
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)  # or a later export in this process could meet the rule
        yield


def _callers(frame: FrameType | None) -> set[str]:
    """The names of torch's functions and ops that are under way."""
    names = set()
    while frame and frame.f_code.co_name != "_call_impl":
        if frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
            names.add(frame.f_code.co_name)
        if variable := _OP_IN_FRAME.get(frame.f_code.co_name):
            names.add(getattr(frame.f_locals.get(variable), "__name__", "").partition(".")[0])
        frame = frame.f_back
    return names


def _pooled_size(size: Any, kernel: int, before: int, after: int, stride: int, dilation: int, ceil: bool) -> Any:
    """Torch's own rule branches on whether the last window would start in the padding."""
    slack = before + after - dilation * (kernel - 1) - 1
    return (size + (min(slack + stride, before) - 1 if ceil else slack)) // stride + 1


def _recurrent_results(x: Tensor, state: Any, _: Any, *settings: Any) -> tuple[Tensor, ...]:
    """Only their shapes, since ONNX has these layers. Torch would find them by unrolling the example's steps."""
    *_, bidirectional, batch_first = settings
    states = [state] if isinstance(state, Tensor) else state
    torch._check(states[0].size(1) == x.size(0 if batch_first else 1))
    outputs = x.new_empty(*x.shape[:2], states[0].size(2) * (1 + bidirectional))
    return outputs, *(part.new_empty(part.shape) for part in states)


# For ops that are translated whole, and whose own rule would fix a size.
_SHAPE_RULES: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: _recurrent_results,
    aten.gru.input: _recurrent_results,
    aten.max_pool1d.default: lambda *args, **kwargs: aten.max_pool1d_with_indices(*args, **kwargs)[0],
}


class _Respelling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func.__name__ == "__get__" and func.__self__.__name__ == "data"
        ):  # which the tracer would take for a constant
            return args[0].detach()
        rule = _RULES.get(func.__name__.removesuffix(".default"))
        return rule(func, *args, **kwargs or {}) if rule else func(*args, **kwargs or {})


def _squeeze(squeeze: Callable[..., Tensor], x: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    """The tracer takes it for granted that a free size is not 1, and keeps no guard."""
    dim = (dims[0] if len(dims) == 1 else dims) if dims else dim
    axes = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in sorted({axis % x.dim() for axis in axes if x.dim() and x.size(axis) == 1}, reverse=True):
        x = squeeze(x, axis)
    return x


def _pad(pad: Callable[..., Tensor], x: Tensor, amounts: Sequence[Any], *rest: Any, **more: Any) -> Tensor:
    """Give an axis a new symbol when it is padded by amounts that came from `max`, as those of SAME padding do.

    Each such pad would repeat the formula of the size before it several times, which the exporter cannot keep up with.
    """

    def opaque(number: Any) -> Any:
        return torch.full((), number, dtype=torch.int64).item()

    given = []
    for size, before, after in zip(reversed(x.shape), amounts[::2], amounts[1::2], strict=False):
        if isinstance(after, torch.SymInt) and after.node.expr.has(Max):
            total, before = opaque(size + before + after), opaque(before)
            torch._check(total >= 1)
            after = total - size - before
        given += [before, after]
    return pad(x, given, *rest, **more)


def _pool(
    rank: int, reduce: Callable[..., Tensor], pool: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A kernel is an attribute in ONNX, so one that is the input's own size becomes a reduction."""
    names = ("kernel_size", "stride", "padding", "dilation" if reduce is torch.amax else "ceil_mode", "more", "more")
    given = dict(zip(names, args, strict=False)) | kwargs
    kernel, padding, dilation = (
        list(value) * (rank // len(value)) if isinstance(value, Sequence) else [value] * rank
        for value in (given["kernel_size"], given.get("padding", 0), given.get("dilation", 1))
    )
    is_plain = padding == [0] * rank and dilation == [1] * rank and len(args) < 6 and not given.get("divisor_override")
    is_whole = all(statically_known_true(size == own) for size, own in zip(kernel, x.shape[-rank:], strict=True))
    if is_plain and is_whole and any(isinstance(size, torch.SymInt) for size in kernel):
        return reduce(x, list(range(-rank, 0)), keepdim=True)
    return pool(x, *args, **kwargs)


def _interpolate(interpolate: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Rule out the few sizes at which torch's kernels take shortcuts, and then differ even from each other."""
    result = interpolate(x, *args, **kwargs)
    factors = kwargs.get("scale_factor") if not kwargs.get("recompute_scale_factor") else None
    factors = factors if isinstance(factors, Sequence) else [factors] * (x.dim() - 2)
    for old, new, factor in zip(x.shape[2:], result.shape[2:], factors, strict=True):
        if isinstance(new, torch.SymInt):
            torch._check(new > (1 if kwargs.get("antialias") else 0))
            if factor and factor % 1 and 1 < factor < 3:
                torch._check(new > old * int(factor))
    return result


def _upsample_nearest(upsample: Callable[..., Tensor], x: Tensor, size: Any, *args: Any, **kwargs: Any) -> Tensor:
    """An early torch saved these ops with both a size and factors. The exporter lets no decomposition at them."""
    factors = [*args, *kwargs.values()]
    result = resize_nearest(x, size, factors if factors and all(factors) else None)
    return upsample(x, size, *args, **kwargs) if result is NotImplemented else result


_RULES: dict[str, Callable[..., Any]] = {
    "squeeze": _squeeze,
    "squeeze_": _squeeze,
    "pad": _pad,
    "interpolate": _interpolate,
    **{f"upsample_nearest{rank}d": _upsample_nearest for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_pool, rank, torch.mean) for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": partial(_pool, rank, torch.amax) for rank in (1, 2, 3)},
}
