"""Arguments that a model may take, the likely ones first. A tensor among them is a `TensorSpec`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from unjit.converter.inputs.hints import Hints, Layer
from unjit.converter.inputs.specs import TensorSpec, specs_in
from unjit.converter.inputs.values import with_token_range
from unjit.converter.sources.interface import Parameter, Signature

Shape: TypeAlias = tuple[int | str | None, ...]  # as a file declares it

_STEPS, _RATE = 16, 16000  # a sequence's length after all strided layers, and audio samples per second
_USUAL = {  # by the number of axes
    1: (16, 64, 256, 1024, 16000),
    2: (224, 32, 64, 28, 48, 96, 112, 128, 256, 299, 384, 512, 640),
    3: (16, 32, 64, 96),
}
_IS_LENGTH = re.compile(r"(?i)len(s|gths?)?(_\w+)?$").search
_IS_RATE = re.compile(r"(?i)sr|fs|(sampl\w*)?rate").fullmatch
_IS_SOUND = re.compile(r"(?i)audio|wav|speech|pcm|signal").search
_IS_SEQUENCE = re.compile(r"(?i)seq|len|time|sample|frame").search
_IS_BYTES = re.compile(r"(?i)byte|pixel").search


def for_shapes(
    signature: Signature, shapes: Sequence[Shape], specs: Sequence[Any], hints: Hints
) -> Iterator[list[Any]]:
    """For a file that declares its inputs' dtypes and shapes, and may leave sizes free."""
    rows = {shape[0] for shape in shapes if len(shape) > 1 and isinstance(shape[0], str) and not _IS_SEQUENCE(shape[0])}
    shapes = [tuple("batch" if size in rows else size for size in shape) for shape in shapes]
    inputs = list(zip((each.name for each in signature.parameters), shapes, specs, strict=True))
    images = [shape[2:] for name, shape, _ in inputs if len(shape) > 3 and "past" not in name]
    axes = max((len(sides) for sides in images if not all(isinstance(size, int) for size in sides)), default=1)
    is_sound = any(_IS_SOUND(name) and len(shape) < 3 for name, shape, _ in inputs)
    lengths = _lengths(hints, axes, 64 if axes == 2 else _RATE if is_sound else None)
    ways, seen = ("batch", "length", "width"), []
    names = [
        *dict.fromkeys(size for shape in shapes for size in shape[1:] if isinstance(size, str) and "batch" not in size)
    ]
    is_related = axes > 1 or any("+" in name or "total" in name for name in names)
    # Size differences between differently named axes.
    gaps = [0] if is_related or len(names) < 2 else [3 * hints.stride, 0]
    for length, way, turn, gap in _in_turn([lengths, ways, range(4), gaps]):
        own = {name: length + gap * at for at, name in enumerate(names)}
        args = []
        for name, shape, spec in inputs:
            sizes = tuple(
                _size(shape, axis, own.get(str(size), length), way, hints.layers[name])
                for axis, size in enumerate(shape)
            )
            spec = _with_values(replace(spec, shape=sizes), name, hints)
            if spec.is_integral and spec.dtype.itemsize > 2 and not spec.span and sizes in ((), (1,)):
                number = (numbers := _numbers(name, hints, length))[min(turn, len(numbers) - 1)]
                spec = replace(spec, span=(number, number + 1))
            args.append(spec)
        if args not in seen:
            seen.append(args)
            yield args


def _size(shape: Shape, axis: int, length: int, way: str, layers: Sequence[Layer]) -> int:
    """`way` says what an axis that could be several things is taken for."""
    if isinstance(name := shape[axis] or "", int) or shape[axis] == 0:
        return int(name or 0)
    if "+" in name:  # as in past_sequence_length + 1
        return sum(int(part) if part.strip().isdecimal() and len(part) < 6 else length for part in name.split("+")[:4])
    if "batch" in name.lower() or (axis == 0 and not _IS_SEQUENCE(name) and len(shape) > 1):
        return 1
    for layer in layers[:1]:
        is_own = axis == 1 and layer.axes == len(shape) - 2 > 0 if layer.axes else axis == len(shape) - 1
        if is_own and (layer.axes or way == "width"):
            return layer.width
    is_inner = 0 < axis < len(shape) - 1 and len(shape) < 4 and shape[0] != 1 and isinstance(shape[0], int)
    # A recurrent state has its batch on an inner axis.
    if way == "batch" and not _IS_SEQUENCE(name) and (is_inner or len(shape) == 1):
        return 1
    return 2 * length if "total" in name else length


def for_types(signature: Signature, hints: Hints) -> Iterator[list[Any]]:
    """For a file that has only the types of its arguments."""
    choices = [_choices(parameter, hints, is_first=not at) for at, parameter in enumerate(signature.required)]
    for chosen in _in_turn(choices) if all(choices) else ():
        first = next(specs_in(chosen), TensorSpec((1, _STEPS)))
        yield [each(first.shape) if callable(each) else each for each in chosen]


def _choices(parameter: Parameter, hints: Hints, *, is_first: bool) -> list[Any]:
    """A choice may be a function of the shape of the first tensor."""
    name, type = parameter.name, parameter.type
    plain: dict[str, list[Any]] = {
        "int": [*[lambda shape: shape[-1]] * bool(_IS_LENGTH(name)), *_numbers(name, hints, _STEPS)],
        "float": [0.5, 1.0],
        "bool": [False, True],
        "str": [text for text in hints.literals if isinstance(text, str)],
    }
    if type in plain or type.startswith("Optional["):
        return plain.get(type, [None])
    specs = list(dict.fromkeys(_tensors(name, hints)))
    if type == "List[Tensor]":  # a detector's images have no batch axis
        return [[each] for spec in specs for each in (replace(spec, shape=spec.shape[1:]), spec)]
    if re.fullmatch(r"Tuple\[Tensor(, Tensor)*\]", type):
        return [(spec,) * type.count("Tensor") for spec in specs]
    if type != "Tensor":
        return []
    own = 3 * bool(hints.layers[name] and "mask" not in name.lower() and not _IS_LENGTH(name))
    return [*specs[:own], *(() if is_first else _like_the_first(name, hints)), *specs[own:]]


def _like_the_first(name: str, hints: Hints) -> Iterator[Any]:
    for axis in (1, -1, 0) if _IS_LENGTH(name) else ():
        yield lambda shape, axis=axis: TensorSpec((1,), torch.int64, (n := shape[axis % len(shape)], n + 1))
    if "offset" in name:  # as EmbeddingBag takes them
        yield TensorSpec((1,), torch.int64, (0, 1))
    if _IS_RATE(name):
        yield TensorSpec((), torch.int64, (_RATE, _RATE + 1))
    forms = [(None, torch.float32), (2, torch.float32), (None, torch.bool), (2, torch.bool), (2, torch.int64)]
    for count, dtype in reversed(forms) if name in hints.rows or "mask" in name.lower() else forms:
        yield lambda shape, count=count, dtype=dtype: _with_values(TensorSpec(shape[:count], dtype), name, hints)


def _tensors(name: str, hints: Hints) -> Iterator[TensorSpec]:
    for shape in ((1, _STEPS), (1, 1), (1, 77), (1,)) if name in hints.rows else ():  # CLIP's text has 77 places
        yield TensorSpec(shape, torch.int64, (0, hints.rows[name]))
    for layer in list(dict.fromkeys(hints.layers[name]))[:3]:
        yield from (TensorSpec(shape, layer.dtype) for shape in _shapes(layer, hints))
    rows = [(1, length) for length in _lengths(hints, 1, _RATE if _IS_SOUND(name) else None)]
    others = (1, 3, 224, 224), (1, *rows[0]), rows[0][1:], (1, _STEPS, _STEPS)
    yield from map(TensorSpec, (*rows[:4], *others))
    yield from (TensorSpec(shape, torch.int64) for shape in ((1, _STEPS), (_STEPS,), (2, 1)))
    yield from map(TensorSpec, rows[4:])


def _shapes(layer: Layer, hints: Hints) -> Iterator[tuple[int, ...]]:
    width = layer.width
    if layer.states:
        yield from ((layer.states, 1, width), (1, width), (layer.states, width))
    elif not layer.axes:
        yield from ((1, width), (1, _STEPS, width), (_STEPS, 1, width), (1, 1, width), (width,), (1, width, _STEPS))
    for length in _lengths(hints, layer.axes) if layer.axes else ():
        sides = (length,) * layer.axes
        yield from [(1, width, *sides), (1, *sides) if width == 1 else (1, *sides, width)]


def _with_values(spec: TensorSpec, name: str, hints: Hints) -> TensorSpec:
    if spec.is_integral:
        is_bytes = spec.dtype == torch.uint8 or (spec.dtype.itemsize > 1 and _IS_BYTES(name))
        return spec if "mask" in name.lower() else with_token_range(spec, hints.rows.get(name, 256 * bool(is_bytes)))
    if len(spec.shape) > 1 or math.prod(spec.shape) > 3 or not spec.dtype.is_floating_point:
        return spec
    return replace(spec, span=(1000, 2000) if "max" in name.lower() else (0.5, 1))  # a setting, such as a scale


def _lengths(hints: Hints, axes: int, first: int | None = None) -> list[int]:
    """Sizes to try for each of `axes` spatial axes. The first is a multiple of the strides, as a U-Net needs."""
    usual, stride = _USUAL[min(axes, 3)], hints.stride
    least = hints.span + (_STEPS - 1) * stride * (axes == 1)
    fitted = -(-max(least, first or usual[0]) // stride) * stride
    compared = [number for number in hints.literals if isinstance(number, int) and number >= 8]
    more = [hints.span, *(fitted * 2**power for power in range(1, 5))]
    lengths = dict.fromkeys([fitted, *hints.lengths[:8], *compared[:8], *usual, *more])
    return [length for length in lengths if length > 3]  # a size of 1 may pass only by broadcasting


def _numbers(name: str, hints: Hints, length: int) -> list[int]:
    compared = [number for number in hints.literals if isinstance(number, int) and abs(number) < 2**31 - 1]
    return list(dict.fromkeys([length if _IS_LENGTH(name) else _RATE if _IS_RATE(name) else 1, *compared[:8], 1, 0, 2]))


def _in_turn(choices: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """All combinations, ordered by the sum of their indices, so that early choices come first."""

    def with_sum(rest: Sequence[Sequence[Any]], total: int) -> Iterator[tuple[Any, ...]]:
        if not rest:
            yield ()
            return
        for at in range(max(total - sum(len(each) - 1 for each in rest[1:]), 0), min(total + 1, len(rest[0]))):
            yield from ((rest[0][at], *others) for others in with_sum(rest[1:], total - at))

    for total in range(sum(len(each) - 1 for each in choices) + 1):
        yield from with_sum(choices, total)
