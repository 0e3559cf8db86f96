"""Layers that serve several sizes, from the layers for each of them.

A layer that holds a size can often say the same in terms of its input. That the result holds at further sizes is
likely, not proven: it does not if the model's code computes from a size what happens to be equal at these.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from converter.targets.ncnn.files import Layer

_THE_REST = -1


def merged(versions: Sequence[Sequence[Layer]]) -> list[Layer] | None:
    if len(set(map(len, versions))) > 1:
        return None
    layers = [layer for alike in zip(*versions, strict=True) if (layer := _merged(alike))]
    return layers if len(layers) == len(versions[0]) else None


def _merged(versions: Sequence[Layer]) -> Layer | None:
    first = versions[0]
    wirings = [(layer.type, layer.inputs, layer.outputs, layer.weights, layer.settings.keys()) for layer in versions]
    if any(wiring != wirings[0] for wiring in wirings):
        return None
    settings = dict(first.settings)
    for key, value in first.settings.items():
        if all(layer.settings[key] == value for layer in versions):
            continue
        if key in first.relative and all(layer.relative.get(key) == first.relative[key] for layer in versions):
            settings[key] = first.relative[key]
        elif first.type == "Input":
            settings[key] = 0
        elif first.type == "Reshape" and _THE_REST not in settings.values():
            settings[key] = _THE_REST
        else:
            return None
    return replace(first, settings=settings)
