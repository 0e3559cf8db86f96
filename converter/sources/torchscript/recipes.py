"""The arguments with which today's class builds a scripted standard layer, read from the constants that it keeps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from unjit.converter.sources.torchscript.reading.graph import Graph, Node
from unjit.converter.sources.torchscript.reading.unit import unmangled
from unjit.converter.sources.torchscript.tree import Placed
from unjit.passes.analysis.standard_layers import Recipe, build, fits, layer_class, shortened
from unjit.passes.ir import Arg, leaves
from unjit.passes.ops.record import Settings

_NOT_SETTINGS = ("device", "dtype", "size_average", "reduce")
# Constructor arguments that a layer does not keep under their own name, and the tensors that show them.
_HAS_TENSOR = {"bias": ("bias", "in_proj_bias"), "add_bias_kv": ("bias_k",)}
# What a layer keeps and may differ in, because no result in eval mode depends on it.
_INCIDENTAL = ("training", "enable_nested_tensor", "_is_full_backward_hook")


def recipe_of(layer: Placed) -> Recipe | None:
    """None if no arguments give the same layer, as when its author changed a part of it afterwards."""
    cls = layer_class(layer.module)
    if cls is None or "container" in cls.__module__:
        return None
    settings = _COMPOSITES[cls](layer) if cls in _COMPOSITES else _kept_settings(layer, cls)
    if settings is None or not fits(layer.module, cls, settings) or not _is_alike(layer, build((cls, settings))):
        return None
    is_attention = cls is nn.MultiheadAttention
    if is_attention:
        settings = {
            name: v for name, v in settings.items() if name not in ("kdim", "vdim") or v != settings["embed_dim"]
        }
    graph = layer.script.methods["forward"].graph if is_attention or cls is nn.EmbeddingBag else None
    return (cls, shortened(settings)) if graph is None or runs_as_today(cls.__name__, graph, settings) else None


def runs_as_today(name: str, graph: Graph, args: Mapping[str, Arg]) -> bool:
    """Whether nothing is known that sets a saved function or layer apart from today's of that name."""
    if args.get("max_norm") is not None:  # TorchScript takes the rescaling of an embedding for dead code
        return False
    if name == "torch.functional.stft" and args.get("return_complex") is None:  # which then gave pairs of floats
        return False
    is_attention = name.endswith(("MultiheadAttention", "multi_head_attention_forward"))
    return not is_attention or any(node.kind == "aten::scaled_dot_product_attention" for node in _nodes(graph))


def _nodes(graph: Graph) -> Iterator[Node]:
    """Those of the functions that it calls as well."""
    for node in graph.walk():
        yield node
        if node.kind == "prim::CallFunction":
            yield from _nodes(node.detail.graph)


def _kept(layer: Placed, name: str) -> Any:
    value = layer.script.get(name)
    return tuple(value) if isinstance(value, list) else value


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, (int, float, str, type(None))) for leaf in leaves(value))


def _kept_settings(layer: Placed, cls: type[nn.Module]) -> Settings | None:
    is_recurrent = issubclass(cls, nn.RNNBase)
    settings: Settings = {}
    for name, parameter in inspect.signature(nn.RNNBase if is_recurrent else cls).parameters.items():
        if (
            name in _NOT_SETTINGS
            or name.startswith("_")
            or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ):
            continue
        is_kept = layer.script.has(name)
        if name in _HAS_TENSOR and not (is_kept and isinstance(_kept(layer, name), bool)):
            settings[name] = any(tensor in layer.module.attributes for tensor in _HAS_TENSOR[name])
        elif is_kept:
            settings[name] = _kept(layer, name)
        else:
            return None
    if is_recurrent:
        mode = settings.pop("mode")
        settings |= {"nonlinearity": mode.removeprefix("RNN_").lower()} if cls is nn.RNN else {}
        if cls is not nn.LSTM:
            del settings["proj_size"]
    if "bias" in settings and not settings.get("affine", settings.get("elementwise_affine", True)):
        del settings["bias"]
    return settings if (settings or _is_scripted(layer)) and _is_plain(tuple(settings.values())) else None


def _is_scripted(layer: Placed) -> bool:
    """For a layer that has no settings to show it. A trace holds no branch and calls no function."""
    forward = layer.script.methods.get("forward")
    return forward is not None and forward.graph.has("prim::If", "prim::CallFunction")


def _is_alike(layer: Placed, built: nn.Module) -> bool:
    """Whether both have the same children and, at every level, the same values under the same names."""
    children = {name: child for name, child in built._modules.items() if child is not None}
    kept = (name for name, value in vars(built).items() if _is_plain(value) and layer.script.has(name))
    return (
        layer.module.short_class_name == type(built).__name__
        and layer_class(layer.module) is not None
        and set(children) == set(layer.module.children)
        and all(name in _INCIDENTAL or _kept(layer, name) == vars(built)[name] for name in kept)
        and all(_is_alike(layer.child(name), child) for name, child in children.items())
    )


def _part(layer: Placed) -> Any:
    """A child that is itself an argument of the constructor."""
    layer.module.recipe = layer.module.recipe or recipe_of(layer)
    return layer.module if layer.module.recipe else None


def _activation(layer: Placed) -> Any:
    if "activation" in layer.module.children:
        return _part(layer.child("activation"))
    if "_ff_block" not in layer.script.methods:
        return None
    found = []
    for node in layer.script.methods["_ff_block"].graph.nodes:
        if node.kind == "prim::CallFunction":
            found.append(unmangled(node.detail.name))
        elif node.kind.startswith("aten::"):
            found.append(node.kind if node.inputs[-1].value != "tanh" else "")
    return {"torch.nn.functional.relu": "relu", "aten::gelu": "gelu"}.get(" ".join(found))


def _transformer_layer(layer: Placed) -> Settings | None:
    if not {"self_attn", "linear1", "norm1"} <= set(layer.module.children) or not layer.script.has("norm_first"):
        return None
    attention, linear, norm = recipe_of(layer.child("self_attn")), layer.child("linear1"), layer.child("norm1")
    activation = _activation(layer)
    if attention is None or activation is None or not (linear.script.has("out_features") and norm.script.has("eps")):
        return None
    return {
        "d_model": attention[1]["embed_dim"],
        "nhead": attention[1]["num_heads"],
        "dim_feedforward": _kept(linear, "out_features"),
        "layer_norm_eps": _kept(norm, "eps"),
        "norm_first": _kept(layer, "norm_first"),
        **{name: attention[1][name] for name in ("dropout", "batch_first", "bias")},
        **({} if activation == "relu" else {"activation": activation}),
    }


def _stack(stack: Placed) -> Settings | None:
    """An encoder or a decoder."""
    if "layers" not in stack.module.children:
        return None
    layers = [stack.child("layers").child(name) for name in stack.module.children["layers"].children]
    parts = [_part(layer) for layer in layers]
    if not parts or not all(parts) or len({_shown(part.recipe[1].get("activation")) for part in parts}) > 1:
        return None
    is_encoder = layer_class(stack.module) is nn.TransformerEncoder
    settings = {"encoder_layer" if is_encoder else "decoder_layer": parts[0], "num_layers": len(parts)}
    if "norm" in stack.module.children:
        settings["norm"] = _part(stack.child("norm"))
    if not is_encoder:
        return settings
    if not stack.script.has("use_nested_tensor"):
        return None
    return settings | {
        "enable_nested_tensor": _kept(stack, "use_nested_tensor"),
        "mask_check": _kept(stack, "mask_check"),
    }


def _shown(activation: Any) -> Any:
    """A function leaves no constant that `_is_alike` could compare."""
    return activation if isinstance(activation, str) else None


def _transformer(model: Placed) -> Settings | None:
    if set(model.module.children) != {"encoder", "decoder"}:
        return None
    encoder, decoder = _part(model.child("encoder")), _part(model.child("decoder"))
    if not (encoder and decoder and "encoder_layer" in encoder.recipe[1] and "decoder_layer" in decoder.recipe[1]):
        return None
    first, second = encoder.recipe[1]["encoder_layer"].recipe[1], decoder.recipe[1]["decoder_layer"].recipe[1]
    depths = {
        "num_encoder_layers": encoder.recipe[1]["num_layers"],
        "num_decoder_layers": decoder.recipe[1]["num_layers"],
    }
    return first | depths if first == second else None


_COMPOSITES: dict[type, Callable[[Placed], Settings | None]] = {
    nn.TransformerEncoderLayer: _transformer_layer,
    nn.TransformerDecoderLayer: _transformer_layer,
    nn.TransformerEncoder: _stack,
    nn.TransformerDecoder: _stack,
    nn.Transformer: _transformer,
}
