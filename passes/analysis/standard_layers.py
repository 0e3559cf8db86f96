"""Which `nn` layer runs exactly a given op: its class, its constructor's arguments and its inputs."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import nn

from unjit.passes.ir import Arg, Attribute, Module, Op, Value, is_literal, leaves
from unjit.passes.ops import LAYERS
from unjit.passes.ops.record import Settings

# A setting may be a `Module` that has a recipe itself.
Recipe: TypeAlias = tuple[type, Settings]

# The ops' arguments that a layer's `forward` takes, in its order.
_INPUTS = (
    "self", "input", "indices", "input1", "input2", "x1", "x2", "anchor", "positive", "negative", "log_probs", "target",
    "targets", "input_lengths", "target_lengths", "offsets", "per_sample_weights", "hx",
)  # fmt: skip
_ATTRIBUTE_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
# Settings for which one number stands for the same number on every axis.
_PER_AXIS = {"kernel_size", "stride", "padding", "output_padding", "dilation", "output_size", "size", "scale_factor"}


@dataclass
class LayerCall:
    settings: Settings
    inputs: list[Arg]
    outputs: list[Value]
    absorbed: list[Op] = field(default_factory=list)  # further ops that the layer runs itself, last first


def layer_class(module: Module) -> type[nn.Module] | None:
    """The class in `torch.nn` that the module is an instance of."""
    if not re.fullmatch(r"torch\.nn\.modules\.\w+\.\w+", module.class_name):
        return None
    name = module.short_class_name
    return getattr(nn, "Linear" if name == "NonDynamicallyQuantizableLinear" else name, None)


def describe(op: Op) -> LayerCall | None:
    """The call of `op.layer` that computes the op's results. None if no setting of that layer does."""
    cls = layer_class(op.layer) if op.layer else None
    row = LAYERS.get((cls.__name__, op.kind)) if cls else None
    if op.layer is None or cls is None or row is None or not _reads_own_weights(op, op.layer):
        return None
    if (computed := row.computed(op.args)) is None:
        return None
    copied = {pair.partition("=")[0]: op.args[pair.rpartition("=")[2]] for pair in row.copied.split()}
    inplace = {"inplace": True} if op.kind.endswith("_") else {}
    inputs = [op.args[name] for name in _INPUTS if op.args.get(name) is not None]
    call = LayerCall(copied | computed | inplace, inputs, list(op.results))
    _absorb_padding(op, call)
    _absorb_initial_state(op, call)
    _absorb_broadcast(op, call)
    if cls.__name__.startswith("AdaptiveMax") and op.results[1].users:
        call.settings["return_indices"] = True
    elif cls.__name__.startswith("AdaptiveMax") or cls is nn.EmbeddingBag:
        del call.outputs[1:]
    call.settings = shortened(call.settings)
    is_whole = not any(result.users for result in op.results[len(call.outputs) :])
    return call if is_whole and fits(op.layer, cls, call.settings) else None


def _reads_own_weights(op: Op, layer: Module) -> bool:
    """Whether every argument but the inputs is a literal, or the layer's attribute of that name."""
    for name, arg in op.args.items():
        if name in _INPUTS or (is_literal(arg) and (arg is not None or name not in layer.attributes)):
            continue
        if name == "params":
            if list(arg) != [a for a in layer.attributes.values() if a.role == "parameter"]:
                return False
        elif arg is None or arg is not layer.attributes.get(_ATTRIBUTE_NAMES.get(name, name)):
            return False
    return True


def _own_op(arg: Arg, kind: str, user: Op) -> Op | None:
    own = isinstance(arg, Value) and arg.comes_from(kind) and arg.users == [user]
    return arg.op if own and arg.op.layer is user.layer else None


def _absorb_padding(op: Op, call: LayerCall) -> None:
    """A convolution with a `padding_mode` pads first."""
    pad = _own_op(op.args["input"], "aten::pad", op) if re.fullmatch(r"aten::conv\dd", op.kind) else None
    if (
        not pad
        or not is_literal(amounts := pad.args["pad"])
        or pad.args["mode"] == "constant"
        or any(op.args["padding"])
    ):
        return
    if amounts[::2] == amounts[1::2] and len(amounts) == 2 * len(op.args["stride"]) and min(amounts) >= 0:
        call.settings |= {"padding": amounts[::-2], "padding_mode": pad.args["mode"]}
        call.inputs, call.absorbed = [pad.args["self"]], [pad]


def _absorb_initial_state(op: Op, call: LayerCall) -> None:
    """A recurrent layer that is given no state starts from zeros."""
    zeros = [_own_op(state, "aten::zeros", op) for state in leaves(op.args.get("hx"))]
    if all(zeros):
        call.inputs, call.absorbed = call.inputs[:1], [zero for zero in dict.fromkeys(zeros) if zero]


def _absorb_broadcast(op: Op, call: LayerCall) -> None:
    """Some losses broadcast their two inputs first."""
    if op.kind not in ("aten::l1_loss", "aten::mse_loss", "aten::smooth_l1_loss", "aten::huber_loss"):
        return
    first, second = (_own_op(arg, "prim::Unpack", op) for arg in call.inputs)
    if first and first is second and first.results == call.inputs:
        broadcast = _own_op(first.args["self"], "aten::broadcast_tensors", first)
        if broadcast and type(broadcast.args["tensors"]) is tuple:
            call.inputs, call.absorbed = list(broadcast.args["tensors"]), [first, broadcast]


def shortened(settings: Settings) -> Settings:
    return {name: _shortest(name, value) for name, value in settings.items()}


def _shortest(name: str, value: Any) -> Any:
    if (
        type(value) is tuple
        and len(set(value)) == 1
        and value[0] is not None
        and (name in _PER_AXIS or (name == "normalized_shape" and len(value) == 1))
    ):
        return value[0]
    return value


def fits(module: Module, cls: type, settings: Settings) -> bool:
    """Whether the layer that these settings build has the module's parameters and buffers, and no others."""
    stored = {
        attribute.path.removeprefix(f"{module.path}."): (attribute.role, tuple(attribute.value.shape))
        for below in module.walk()
        for attribute in below.attributes.values()
        if attribute.role in ("parameter", "buffer")
    }
    if any(isinstance(value, Module) for value in settings.values()):  # the cache would keep their weights alive
        return stored == _tensors_of.__wrapped__(cls, tuple(settings.items()))
    return stored == _tensors_of(cls, tuple(settings.items()))


class _SkipInit(torch.overrides.TorchFunctionMode):
    """Random initialisation on the meta device would import half of torch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func.__name__.endswith(("uniform_", "normal_")) else func(*args, **(kwargs or {}))


def build(recipe: Recipe) -> nn.Module:
    """The layer, on the meta device."""
    cls, settings = recipe
    built = {name: build(v.recipe) if isinstance(v, Module) and v.recipe else v for name, v in settings.items()}
    with torch.device("meta"), _SkipInit(), warnings.catch_warnings(action="ignore"):
        layer: nn.Module = cls(**built)
    return layer


@cache
def _tensors_of(cls: type, settings: tuple[tuple[str, Any], ...]) -> dict[str, Any] | None:
    try:
        layer = build((cls, dict(settings)))
    except (TypeError, ValueError, AssertionError, RuntimeError):
        return None
    tensors = (("parameter", layer.named_parameters()), ("buffer", layer.named_buffers()))
    return {name: (role, tuple(tensor.shape)) for role, named in tensors for name, tensor in named}


def guess_settings(module: Module) -> Settings | None:
    """For a layer that never runs: settings that give it the tensors it has. The others are unknown."""
    cls = layer_class(module)
    a: dict[str, Attribute | int | None] = {"groups": 1, "padding_idx": -1, "training": False}
    a |= {name: module.attributes.get(name) for name in ("weight", "bias", "running_mean")}
    if cls is None or not isinstance(a["weight"], Attribute):
        return {} if cls and fits(module, cls, {}) else None
    settings = next((row.guess(a) for (name, _), row in LAYERS.items() if name == cls.__name__ and row.guess), None)
    return shortened(settings) if settings is not None and fits(module, cls, settings) else None
