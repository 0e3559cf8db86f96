"""Ops that meant something else when a file was saved.

The first three follow the archive's `version`, as torch's own upgraders do. torch has none for the others.
"""

from __future__ import annotations

from collections.abc import Callable

from unjit.converter.sources.torchscript.reading.builder import Builder, literal
from unjit.converter.sources.torchscript.reading.graph import Symbol
from unjit.converter.sources.torchscript.reading.types import BOOL, FLOAT, INT, NONE, TENSOR
from unjit.converter.sources.torchscript.reading.unit import Unit

Keywords = dict[str, Symbol]
Upgrade = Callable[[Builder, Unit, str, list[Symbol], Keywords], Symbol | None]


def _truncated(b: Builder, name: str, args: list[Symbol], keywords: Keywords) -> Symbol:
    return b.op("aten::div" + "_" * name.endswith("_"), *args, **keywords | {"rounding_mode": literal("trunc")})


def _div(b: Builder, unit: Unit, name: str, args: list[Symbol], keywords: Keywords) -> Symbol | None:
    """Integers gave an integer."""
    if unit.archive.version >= 4 or "rounding_mode" in keywords or len(args) != 2 or args[0].type != TENSOR:
        return None
    x, y = args
    if y.type == FLOAT:
        return None
    is_float = b.op("aten::is_floating_point", x)
    if y.type == TENSOR:
        is_float = b.either(is_float, lambda: literal(True), lambda: b.op("aten::is_floating_point", y))
    elif y.type != INT:
        is_float = b.either(is_float, lambda: literal(True), lambda: b.add("prim::isinstance", [y], BOOL, (FLOAT,)))
    return b.either(is_float, lambda: b.op(name, x, y, **keywords), lambda: _truncated(b, name, args, keywords))


def _full(b: Builder, unit: Unit, name: str, args: list[Symbol], keywords: Keywords) -> Symbol | None:
    """Without a dtype it gave floats, whatever the fill."""
    if unit.archive.version >= 5 or len(args) != 2 or "out" in keywords:
        return None
    (size, fill), dtype = args, keywords.get("dtype", literal(None))

    def of_floats() -> Symbol:
        number = literal(float(fill.value)) if type(fill.value) in (int, bool) else b.op("aten::Float", fill)
        return b.op(name, size, number, **keywords)

    if fill.type == FLOAT or dtype.type == INT:
        return None
    if dtype.value is None:
        return of_floats()
    return b.either(b.op("aten::__is__", dtype, literal(None)), of_floats, lambda: b.op(name, *args, **keywords))


def _spaced(b: Builder, unit: Unit, name: str, args: list[Symbol], keywords: Keywords) -> Symbol | None:
    """The steps could be left out, and were then a hundred."""
    steps = args[2] if len(args) > 2 else literal(None)
    if unit.archive.version >= (8 if name == "aten::linspace" else 9) or steps.type == INT:
        return None
    if steps.value is None:
        count = literal(100)
    else:
        is_missing = b.op("aten::__is__", steps, literal(None))
        count = b.either(is_missing, lambda: literal(100), lambda: b.add("prim::unchecked_cast", [steps], INT))
    return b.op(name, *args[:2], count, *args[3:], **keywords)


def _floor_divide(b: Builder, unit: Unit, name: str, args: list[Symbol], keywords: Keywords) -> Symbol | None:
    """It rounded toward zero until torch 1.13."""
    return _truncated(b, name, args, keywords) if len(args) == 2 and unit.archive.is_before_1_12 else None


def returns_complex(b: Builder, unit: Unit, x: Symbol, window: Symbol) -> Symbol:
    """Before torch 2.0, `stft` gave pairs of floats unless it was told otherwise or was given complex numbers."""
    unit.makes_pairs = True
    is_complex = b.op("aten::is_complex", x)
    if window.type != TENSOR:
        return is_complex
    return b.either(is_complex, lambda: literal(True), lambda: b.op("aten::is_complex", window))


def _stft(b: Builder, unit: Unit, name: str, args: list[Symbol], keywords: Keywords) -> Symbol | None:
    names = ["self", "n_fft", "hop_length", "win_length", "window", "normalized", "onesided", "return_complex"]
    if len(args) > 7 and args[6].type.name == "str":
        names[5:5] = ["center", "pad_mode"]
    given = dict(zip(names, args, strict=False))
    if not args or given.get("return_complex", literal(None)).type != NONE:
        return None
    flag = returns_complex(b, unit, args[0], given.get("window", literal(None)))
    return b.op(name, **given | keywords | {"return_complex": flag})


def _istft(b: Builder, unit: Unit, name: str, args: list[Symbol], keywords: Keywords) -> Symbol | None:
    """It took such pairs."""
    if not args or not (unit.makes_pairs or getattr(args[0].node, "kind", "") in ("aten::stack", "aten::view_as_real")):
        return None
    x = args[0]
    joined = b.either(
        b.op("aten::is_complex", x), lambda: x, lambda: b.op("aten::view_as_complex", b.op("aten::contiguous", x))
    )
    return b.op(name, joined, *args[1:], **keywords)


UPGRADES: dict[str, Upgrade] = {
    "aten::div": _div,
    "aten::div_": _div,
    "aten::full": _full,
    "aten::linspace": _spaced,
    "aten::logspace": _spaced,
    "aten::floor_divide": _floor_divide,
    "aten::floor_divide_": _floor_divide,
    "aten::stft": _stft,
    "aten::istft": _istft,
}
