"""Fold a batch norm into the convolution or linear layer before it.

    before:  self.bn(self.conv(x))
    after:   self.conv(x)            with scaled weights, and a bias

The two ops may be in different modules. The layer's result must have no other reader, its weights must have no other
use, and the norm must provably act on the layer's feature axis.
"""

from __future__ import annotations

import torch

from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Value, traits

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def fold_batch_norm(method: Method, context: Context) -> int:
    folded = 0
    for norm in method.walk("aten::batch_norm"):
        layer = _sole_producer(norm.args["input"], context)
        if (
            layer
            and _is_fixed(norm, context)
            and _owns_its_weights(layer, context)
            and _axes_agree(layer, norm, context)
        ):
            _fold(norm, layer)
            stored = [norm.args[name] for name in _STATISTICS if norm.args[name]]
            if all(context.readers_of(attribute) == [norm] for attribute in stored):
                for attribute in list(norm.layer.attributes.values()) if norm.layer else stored:
                    if context.readers_of(attribute) in ([], [norm]):
                        del attribute.owner.attributes[attribute.name]
            norm.replace_with(norm.args["input"])
            folded += 1
    return folded


def _sole_producer(arg: Arg, context: Context) -> Op | None:
    """The op that computes a value with only one reader. The search crosses methods that have only one caller."""
    while isinstance(arg, Value) and arg.use_count == 1:
        origin, (user,) = arg.origin, arg.users
        if _block_of(origin) is not _block_of(user):
            break
        if isinstance(origin, Op) and origin.kind != "prim::Call":
            return origin
        method = origin.owner if isinstance(origin, Block) else origin.callee
        if not isinstance(method, Method) or method.owner is context.program.root or len(context.calls_of(method)) != 1:
            break
        if isinstance(origin, Block):
            arg = context.calls_of(method)[0].args.get(method.keywords[origin.params.index(arg)])
        else:
            arg = method.body.results[origin.results.index(arg)]
    return None


def _block_of(place: Op | Block) -> Block | None:
    return place.block if isinstance(place, Op) else place


def _is_stored(arg: Arg, context: Context) -> bool:
    is_float = isinstance(arg, Attribute) and isinstance(arg.value, torch.Tensor) and arg.value.is_floating_point()
    return is_float and arg.value.layout == torch.strided and not context.effects.is_written(arg)


def _is_fixed(norm: Op, context: Context) -> bool:
    args = norm.args
    stored = [args[name] for name in _STATISTICS if args[name] is not None or name.startswith("running")]
    return args["training"] is False and isinstance(args["eps"], float) and all(_is_stored(a, context) for a in stored)


def _owns_its_weights(layer: Op, context: Context) -> bool:
    if traits.base_of(layer.kind) not in {*traits.CONVOLUTIONS, *traits.TRANSPOSED_CONVOLUTIONS, "aten::linear"}:
        return False
    stored = [layer.args["weight"], *filter(None, [layer.args["bias"]])]
    is_own = all(_is_stored(arg, context) and context.consumers_of(arg) == [layer] for arg in stored)
    return is_own and type(layer.args.get("groups", 1)) is int


def _axes_agree(layer: Op, norm: Op, context: Context) -> bool:
    """A layer's features are on axis 1 if its result has the rank of its weight."""
    return (layer.result.rank or norm.result.rank or context.shapes.rank(norm.args["input"])) == layer.args[
        "weight"
    ].value.dim()


def _fold(norm: Op, layer: Op) -> None:
    def stored(op: Op, name: str, default: float = 0.0) -> torch.Tensor:
        return op.args[name].value.detach().double() if op.args[name] else torch.tensor(default, dtype=torch.float64)

    scale = stored(norm, "weight", 1.0) / (stored(norm, "running_var") + norm.args["eps"]).sqrt()
    shift = (stored(layer, "bias") - stored(norm, "running_mean")) * scale + stored(norm, "bias")
    weight: Attribute = layer.args["weight"]
    kernel = [1] * (weight.value.dim() - 2)
    if traits.base_of(layer.kind) in traits.TRANSPOSED_CONVOLUTIONS:  # its weight is (inputs, outputs of a group, ...)
        groups = layer.args["groups"]
        scale = (
            scale.view(groups, -1)
            .repeat_interleave(weight.value.size(0) // groups, 0)
            .view(*weight.value.shape[:2], *kernel)
        )
    else:
        scale = scale.view(-1, 1, *kernel)
    trains = weight.value.requires_grad
    weight.value = (stored(layer, "weight") * scale).to(weight.value.dtype).requires_grad_(trains)
    if layer.args["bias"] is None:
        name = weight.owner.free_name("bias")
        weight.owner.attributes[name] = Attribute(weight.owner, name, None, weight.role)
        layer.set("bias", weight.owner.attributes[name])
    layer.args["bias"].value = shift.to(weight.value.dtype).requires_grad_(trains)
