"""pnnx's `key=value` arguments. Nothing here imports torch, so that a typing error is reported at once."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from unjit.converter.errors import InputError
from unjit.converter.results import Level

T = TypeVar("T")

SUFFIXES = ("f32", "f64", "f16", "bf16", "u8", "i8", "i16", "i32", "i64", "c32", "c64", "c128", "bool")
_ENDINGS = {
    "pnnxparam": ".pnnx.param",
    "pnnxbin": ".pnnx.bin",
    "pnnxpy": "_pnnx.py",
    "pnnxonnx": ".pnnx.onnx",
    "ncnnparam": ".ncnn.param",
    "ncnnbin": ".ncnn.bin",
    "ncnnpy": "_ncnn.py",
}
KEYS = ("inputshape", "inputshape2", "input", "input2", "optlevel", "fp16", "device", "customop", "moduleop", *_ENDINGS)
WEIGHTS = "weights"  # among the paths: what pnnxpy loads
_LEVELS: dict[str, Level] = {"0": "none", "1": "exact", "2": "fast"}
_SHAPE = r"\[([0-9]+(?:,[0-9]+)*)?\]([a-z0-9]*)"


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    suffix: str  # empty if none was given


class Inputs(NamedTuple):
    """The tensors of one call, and the argument that gave them."""

    argument: str
    items: Sequence[Shape | Path]


@dataclass(frozen=True)
class Request:
    model: Path
    paths: dict[str, Path]  # by key, for the files that are wanted
    first: Inputs | None
    second: Inputs | None
    level: Level | None
    fp16: bool
    libraries: list[str]
    kept_modules: list[str]
    warnings: list[str]


def parse(model: Path, arguments: Sequence[str]) -> Request:
    given, warnings = {}, []
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise InputError(
                f"{argument} is not of the form key=value",
                "Write shapes without spaces: inputshape=[1,3,224,224],[1,8]",
            )
        if key in KEYS:
            given[key] = value
        else:
            guesses = "".join(f" (did you mean {guess}?)" for guess in difflib.get_close_matches(key, KEYS, 1))
            warnings.append(f"the unknown key {key} was ignored{guesses}")
    if _choice(given, "device", {"cpu": False, "gpu": True}):
        warnings.append("device=gpu was ignored: models are converted and verified on the CPU, and run on any device")
    first, second = _inputs(given, ""), _inputs(given, "2")
    libraries = _words(given, "customop")
    read = [item for inputs in (first, second) if inputs for item in inputs.items if isinstance(item, Path)]
    return Request(
        model,
        _paths(model, given, [model, *read, *map(Path, libraries)]),
        first,
        second,
        _choice(given, "optlevel", _LEVELS),
        _choice(given, "fp16", {"0": False, "1": True}) is not False,
        libraries,
        _words(given, "moduleop"),
        warnings,
    )


def _choice(given: dict[str, str], key: str, meanings: dict[str, T]) -> T | None:
    if key in given and given[key] not in meanings:
        raise InputError(f"{key} is one of {', '.join(meanings)}, not {given[key]!r}")
    return meanings[given[key]] if key in given else None


def _words(given: dict[str, str], key: str) -> list[str]:
    return [word for word in given.get(key, "").split(",") if word]


def _inputs(given: dict[str, str], number: str) -> Inputs | None:
    by_shape, by_file = f"inputshape{number}", f"input{number}"
    text, files = "".join(given.get(by_shape, "").split()), _words(given, by_file)
    if text and files:
        raise InputError(f"{by_shape} and {by_file} both describe the same inputs", "Give one of them.")
    if not text:
        return Inputs(f"{by_file}={given[by_file]}", list(map(Path, files))) if files else None
    if not re.fullmatch(f"{_SHAPE}(,{_SHAPE})*,?", text):
        raise InputError(
            f"{by_shape}={text} is not a list of shapes",
            f"Write whole numbers in brackets, then the dtype unless it is f32: {by_shape}=[1,3,8,8],[1,16]i64",
        )
    shapes = [Shape(tuple(map(int, filter(None, s.split(",")))), suffix) for s, suffix in re.findall(_SHAPE, text)]
    for shape in shapes:
        if shape.suffix and shape.suffix not in SUFFIXES:
            raise InputError(f"{by_shape} names the unknown dtype {shape.suffix}", f"Use one of {' '.join(SUFFIXES)}.")
    return Inputs(f"{by_shape}={text}", shapes)


def _paths(model: Path, given: dict[str, str], read: Sequence[Path]) -> dict[str, Path]:
    stem = model.stem.replace("-", "_")
    named = {key: given.get(key, str(model.parent / f"{stem}{ending}")) for key, ending in _ENDINGS.items()}
    paths = {key: Path(name) for key, name in named.items() if name not in ("", os.devnull)}
    if python := paths.get("pnnxpy"):
        paths[WEIGHTS] = python.parent / f"{python.stem}.safetensors"
    taken = {os.path.realpath(path): "one of the inputs" for path in read}
    for key, path in paths.items():
        real = os.path.realpath(path)
        if real in taken:
            raise InputError(f"{key}={path} would replace {taken[real]}")
        if os.path.exists(real) and not os.path.isfile(real):
            raise InputError(f"cannot write {key}={path}: that is not a regular file")
        taken[real] = key
    return paths
