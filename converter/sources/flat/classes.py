"""Name the modules' classes, and complete the numbered containers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from unjit.converter.sources.flat.paths import Path
from unjit.passes.ir import Module

_CONTAINERS = "torch.nn.modules.container."
_LONGEST_GAP = 8
_QUANTIZERS = {"dequantize", "dynamic_matmul", "unpack_weight", "unpack_floats", "quantize_dynamically"}
_LAYERS = {"linear": "Linear", "matmul": "Linear", "conv": "Conv", "index": "Embedding"}


def name_classes(root: Module, known: Mapping[Path, str]) -> None:
    """`known` are the names that the exporter kept. The others are made from the names of the instances."""
    root.class_name = _own_name(known.get((), "Model"))
    unnamed: defaultdict[str, dict[Module, str]] = defaultdict(dict)
    for module in list(root.walk()):
        is_container = _fill_gaps(module)
        if module.class_name:
            continue
        name = known.get(tuple(module.path.split(".")), _CONTAINERS)
        if not name.startswith(_CONTAINERS):
            module.class_name = _own_name(name)
        elif is_container:
            module.class_name = _CONTAINERS + ("Sequential" if module.methods else "ModuleList")
        elif _is_list_of_parameters(module):
            module.class_name = f"{_CONTAINERS}ParameterList"
        elif kind := _quantized_layer(module):
            module.class_name = kind
        else:
            assert module.parent
            unnamed[_word(module)][module] = _word(module.parent) if module.parent.parent else ""
    for word, parents in unnamed.items():
        is_vague = word == "Self" or (len(set(parents.values())) > 1 and not word.endswith(("Block", "Layer")))
        for module, parent in parents.items():
            module.class_name = parent + word if is_vague and not parent.endswith("Block") else word


def _quantized_layer(module: Module) -> str | None:
    """One name for all modules that are one layer in integers, so that they share a class."""
    ops = [getattr(op.callee, "__name__", op.kind) for method in module.methods.values() for op in method.walk()]
    layers = [name for op in ops for word, name in _LAYERS.items() if word in op]
    is_quantized = not _QUANTIZERS.isdisjoint(ops) and not module.children
    return f"Quantized{layers[0]}" if is_quantized and len(layers) == 1 else None


def _is_list_of_parameters(module: Module) -> bool:
    is_numbered = list(module.attributes) == [str(index) for index in range(len(module.attributes))]
    roles = {attribute.role for attribute in module.attributes.values()}
    return is_numbered and roles == {"parameter"} and not module.children and not module.methods


def _own_name(qualified: str) -> str:
    """The class name without its package, so that a module with its own code is not taken for a standard layer."""
    return qualified.rpartition(".")[2]


def _fill_gaps(module: Module) -> bool:
    """Put numbered children in order. Those that left no op, such as a dropout, become identities."""
    names = module.children
    if not names or not all(re.fullmatch(r"0|[1-9]\d{0,5}", name) for name in names):
        return False
    count = max(map(int, names)) + 1
    if count > _LONGEST_GAP * len(names):
        return False
    module.children = {
        name: names.get(name) or Module(name, "torch.nn.modules.linear.Identity", module)
        for name in map(str, range(count))
    }
    return True


def _word(module: Module) -> str:
    """`Attention` for `attention`, and `Layer` for an item of `layers`."""
    named = module
    while named.name.isdigit() and named.parent:
        named = named.parent
    word = "".join(part[:1].upper() + part[1:] for part in named.name.strip("_0123456789").split("_"))
    if named is module:
        return {"": "Block", "Model": "InnerModel"}.get(word, word)
    word = word.removesuffix("s")
    return word if word.endswith(("Layer", "Block", "Stage")) and not named.name[-1].isdigit() else "Block"
