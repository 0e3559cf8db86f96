"""What a model's own layers and comparisons say of its inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from unjit.converter.inputs.values import embedding_rows
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Value, leaves, traits

_COMPARISONS = {"aten::eq", "aten::ne", "aten::__contains__"}
_WIDTHS = ("in_features", "input_size", "embed_dim", "d_model", "in_channels")  # in a layer's recipe


class Layer(NamedTuple):
    """A layer that an input reaches before any other."""

    axes: int  # the number of spatial axes; 0 if the layer reads features from the last axis
    width: int  # its channels or features
    states: int = 0  # layers times directions, if the input is a recurrent layer's state
    dtype: torch.dtype = torch.float32


class _Reach(NamedTuple):
    """How a value depends on the inputs. Sizes are along the last axis that windows slide over."""

    inputs: frozenset[str] = frozenset()  # the inputs that reach the value without passing a layer
    stride: int = 1  # input elements per element of the value
    span: int = 1  # input elements that the value's first element needs
    last: Layer | None = None  # the convolution that the value comes from; its `width` is the output channels


@dataclass
class Hints:
    rows: dict[str, int]  # by parameter: the row count of the smallest embedding table that it indexes
    layers: dict[str, list[Layer]] = field(default_factory=lambda: defaultdict(list))  # by parameter
    stride: int = 1  # the largest of any value
    span: int = 1
    lengths: list[int] = field(default_factory=list)  # input sizes at which a convolution fits the next layer or table
    literals: list[Any] = field(default_factory=list)  # the constants that the model compares values with

    @classmethod
    def of(cls, method: Method) -> Hints:
        hints = cls(embedding_rows(method))
        hints._follow(method.body, [_Reach(frozenset([name])) for name in method.keywords], {})
        return hints

    def _follow(self, block: Block, given: Iterable[_Reach | Attribute], known: dict[Value, Any]) -> list[_Reach]:
        def reach(*args: Arg) -> _Reach:
            return _merged([known[leaf] for leaf in leaves(args) if isinstance(known.get(_key(leaf)), _Reach)])

        def stored(arg: Arg) -> Any:
            found = known.get(_key(arg), arg)
            return found.value if isinstance(found, Attribute) else arg

        known.update(zip(block.params, given, strict=False))
        for op in block.ops:
            if op.kind == "prim::Call":
                args = [x if isinstance(x := known.get(_key(a), a), Attribute) else reach(a) for a in op.args.values()]
                known.update(zip(op.results, self._follow(op.callee.body, args, {}), strict=False))
                continue
            weights = [known.get(_key(x), x) for x in op.operands]
            if weights and len(op.results) == 1 and all(map(_is_tensor, weights)) and _keeps_weight(op):
                weight = weights[0]
                known[op.result] = replace(weight, value=weight.value.t()) if op.kind == "aten::t" else weight
                continue
            own = reach(*op.args.values())
            inner = [each for nested in op.blocks for each in self._follow(nested, [own] * len(nested.params), known)]
            if traits.base_of(op.kind) in _COMPARISONS:
                self.literals += _literals(tuple(op.args.values()))
            if inner:
                own = _merged([own, *inner])
            elif any("Tensor" in str(result.type) for result in op.results):
                settings = {name: stored(arg) for name, arg in op.args.items()}
                own = self._through(op, settings, own, {name: reach(arg).inputs for name, arg in op.args.items()})
            known.update({x: own for x in op.results if "Tensor" in str(x.type)})
        return [reach(result) for result in block.results]

    def _through(self, op: Op, args: Mapping[str, Any], own: _Reach, inputs: Mapping[str, frozenset[str]]) -> _Reach:
        if found := _layer(op, args):
            layer, state, outputs = found
            for name, sources in inputs.items():
                for source in sources:
                    self.layers[source].append(state if state and name == "hx" else layer)
            if own.last and not layer.axes and layer.width > own.last.width and not layer.width % own.last.width:
                side = round((layer.width // own.last.width) ** (1 / own.last.axes))
                self.lengths += [side * own.stride, (side - 1) * own.stride + own.span]
            own = own._replace(inputs=frozenset(), last=Layer(layer.axes, outputs) if layer.axes else None)
        elif traits.base_of(op.kind) in ("aten::add", "aten::add_") and own.stride * own.span > 1:
            for table in (x for x in args.values() if isinstance(x, torch.Tensor) and x.dim() > 1):  # of positions
                places = max(table.shape[:-1])
                self.lengths += [places * own.stride, round(places**0.5) * own.stride] * (places > 3)
        elif "embedding" in op.kind:
            own = own._replace(inputs=frozenset())
        if window := _window(op, args):
            extent, step = window
            own = own._replace(stride=own.stride * step, span=own.span + max(extent - 1, 0) * own.stride)
            self.stride, self.span = max(self.stride, own.stride), max(self.span, own.span)
        return own


def _is_tensor(found: Any) -> bool:
    return isinstance(found, Attribute) and isinstance(found.value, torch.Tensor)


def _keeps_weight(op: Op) -> bool:
    """Early traces transpose and slice a weight before a layer gets it, and quantized files convert it."""
    kinds = ("aten::t", "aten::slice", "aten::to", "aten::sub")
    return traits.base_of(op.kind) in kinds or getattr(op.callee, "__name__", "") == "dequantize"


def _key(arg: Arg) -> Any:
    return arg if isinstance(arg, Value) else None


def _merged(reaches: Sequence[_Reach]) -> _Reach:
    widest = max(reaches, key=lambda each: (each.stride, each.span, bool(each.last)), default=_Reach())
    return widest._replace(inputs=frozenset().union(*(each.inputs for each in reaches)))


def _literals(arg: Arg) -> Iterator[Any]:
    """The int and str constants in an argument, including those that a branch selects or a module stores."""
    for leaf in leaves(arg):
        if isinstance(leaf, Attribute):
            value = (
                leaf.value.item() if isinstance(leaf.value, torch.Tensor) and leaf.value.numel() == 1 else leaf.value
            )
            yield from _literals(tuple(value) if isinstance(value, list) else value)
        elif isinstance(leaf, Value) and leaf.op and leaf.op.kind == "prim::If":
            yield from _literals(tuple(block.results[leaf.op.results.index(leaf)] for block in leaf.op.blocks))
        elif type(leaf) in (int, str):
            yield leaf


def _layer(op: Op, args: Mapping[str, Any]) -> tuple[Layer, Layer | None, int] | None:
    """For a layer's op: the form of its input, the form of its recurrent state, and its output channels."""
    name = op.callee.__name__ if op.kind == "prim::CallPython" else traits.base_of(op.kind).partition("::")[2]
    if op.kind == "prim::CallLayer" and op.layer and op.layer.recipe:
        kind, settings = op.layer.recipe
        width = next((settings[key] for key in _WIDTHS if key in settings), None)
        inner = (each.value for part in op.layer.walk() for each in part.attributes.values() if _is_tensor(each))
        width = width or next((x.size(1) for x in inner if x.dim() == 2 and "Embedding" not in kind.__name__), None)
        states = settings.get("num_layers", 1) * (1 + settings.get("bidirectional", False))
        axes = int(kind.__name__[-2]) if "in_channels" in settings else 0
        state = Layer(0, settings["hidden_size"], states) if "hidden_size" in settings else None
        return (Layer(axes, width), state, settings.get("out_channels", 1)) if width else None
    params = [x.value for x in leaves(args.get("params")) if isinstance(x, Attribute)]
    params = params or [args[key] for key in ("w_ih", "w_hh") if isinstance(args.get(key), torch.Tensor)]
    if len(params) > 1 and isinstance(params[0], torch.Tensor):
        states = args.get("num_layers", 1) * (1 + (args.get("bidirectional") is True))
        return Layer(0, params[0].size(1), 0, params[0].dtype), Layer(0, params[1].size(1), states, params[1].dtype), 1
    weight = next((x for key in ("weight", "other", "mat2") if isinstance(x := args.get(key), torch.Tensor)), None)
    if weight is None or weight.dim() < 2:
        return None
    dtype = weight.dtype if weight.is_floating_point() else torch.float32
    groups = args["groups"] if isinstance(args.get("groups"), int) else 1
    if name.startswith("conv"):
        width, outputs = (
            (len(weight), weight.size(1) * groups) if "transpose" in name else (weight.size(1) * groups, len(weight))
        )
        return Layer(weight.dim() - 2, width, 0, dtype), None, outputs
    if name in ("linear", "matmul", "mm", "addmm", "dynamic_matmul"):
        return Layer(0, weight.size(-1 if name == "linear" else -2), 0, dtype), None, 1
    return None


def _window(op: Op, args: Mapping[str, Any]) -> tuple[int, int] | None:
    """For a sliding-window op: the window's extent minus its padding, and its stride."""

    def number(*names: str, otherwise: int) -> int:
        values = [leaf for name in names for leaf in leaves(args.get(name))[-1:]]
        return next((value for value in values if type(value) is int), otherwise)

    name, weight = getattr(op.callee, "__name__", op.kind), args.get("weight")
    if "transpose" in name or not any(word in name for word in ("conv", "pool", "stft", "unfold")):
        return None
    kernel = (
        weight.size(-1)
        if isinstance(weight, torch.Tensor)
        else number("kernel_size", "n_fft", "length", "size", otherwise=1)
    )
    usual = 1 if "conv" in name else max(kernel // 4, 1) if "stft" in name else kernel
    extent = (kernel - 1) * number("dilation", otherwise=1) + 1 - 2 * number("padding", otherwise=0)
    return extent, max(number("stride", "hop_length", "step", otherwise=usual), 1)
