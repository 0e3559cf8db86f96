"""Parse `--input`: a shape as people type or paste it, a `.npy` file, or a literal."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from unjit.converter import limits
from unjit.converter.errors import InputError
from unjit.converter.inputs.files import read_array

SHORT_NAMES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.complex32: "c32",
    torch.complex64: "c64",
    torch.complex128: "c128",
    torch.bool: "bool",
}
_DTYPES = (
    {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype) and dtype in SHORT_NAMES}
    | {name: dtype for dtype, name in SHORT_NAMES.items()}
    | {"fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
)
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "-inf": -math.inf}
_FORMS = "Write a shape in whole numbers, such as 1x3x224x224, 512:f32 or 1x128:i64:0..30522, or name a .npy file."


@dataclass(frozen=True)
class TensorSpec:
    """A tensor whose values are still to be made up."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    span: tuple[float, float] | None = None  # from the first, up to but not including the second
    order: tuple[int, ...] | None = None  # the axes as they lie in memory, outermost first
    names_dtype: bool = field(default=True, compare=False)  # false where float32 is only the default

    @property
    def is_integral(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape)) or "[]"
        dtype = SHORT_NAMES.get(self.dtype, str(self.dtype))
        if self.span:
            return f"{shape}:{dtype}:{self.span[0]}..{self.span[1]}"
        return shape if dtype == "f32" and len(self.shape) > 1 else f"{shape}:{dtype}"

    __repr__ = __str__


def specs_in(value: Any) -> Iterator[TensorSpec]:
    if isinstance(value, TensorSpec):
        yield value
    for item in value if isinstance(value, list | tuple) else ():
        yield from specs_in(item)


def parse_input(text: str, type: str = "Tensor") -> Any:
    """A `TensorSpec`, a tensor or a literal. The parameter's type settles what `[2, 3]` or `512` means."""
    word = text.strip()
    optional = re.fullmatch(r"Optional\[(.*)\]", type)
    if optional and word.lower() in ("none", "null"):
        return None
    type = optional[1] if optional else type
    if type == "str":
        return text
    if type == "Device":
        return torch.device("cpu")  # where every check runs
    if type == "Tensor":
        return _tensor(word)
    if type == "List[Tensor]":
        return [_tensor(part.strip()) for part in word.split(";")]
    if "Tensor" in type and not type.startswith("Union"):
        raise InputError(f"--input cannot describe an argument of type {type}", "Pass the whole call with --example.")
    try:
        return _literal(word, type)
    except ValueError:
        if type.startswith(("Union", "Any")):
            return _tensor(word)
        raise InputError(f"--input {text} is not a value of type {type}") from None


def _literal(word: str, type: str) -> Any:
    try:
        value = _WORDS[word.lower()] if word.lower() in _WORDS else ast.literal_eval(word)
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(word) from error
    if type == "float" and isinstance(value, int | float) and not isinstance(value, bool):
        return float(str(value))
    if type == "bool" and value in (0, 1):
        return bool(value)
    if type in ("int", "float", "bool") and value.__class__.__name__ != type:
        raise ValueError(word)
    return list(value) if type.startswith("List") and isinstance(value, tuple) else value


def _tensor(word: str) -> TensorSpec | torch.Tensor:
    if word.lower().endswith(".npy"):
        return read_array(Path(word))
    if word.lower().endswith((".pt", ".pth", ".npz", ".safetensors")):
        raise InputError(f"--input takes a shape or a .npy file, not {word}", f"Pass it as: --example {word}")
    if word.lower() in ("true", "false"):
        return torch.tensor(word.lower() == "true")
    if re.fullmatch(r"[-+]?[0-9]*\.[0-9]+(e[-+]?[0-9]+)?", word):
        return torch.tensor(float(word))
    shape, *rest = (part.strip() for part in word.lower().split(":"))
    if suffixed := re.fullmatch(r"(.*[])])\s*([a-z][\w.]*)", shape):  # [1,16]i64
        shape, rest = suffixed[1], [suffixed[2], *rest]
    span = rest.pop() if rest and ".." in rest[-1] else None
    name = ":".join(rest).removeprefix("torch.") or "f32"
    if name not in _DTYPES:
        raise InputError(f"--input {word} has an unknown dtype", f"Use one of: {' '.join(SHORT_NAMES.values())}")
    dtype = _DTYPES[name]
    return TensorSpec(_shape(shape, word), dtype, _span(span, dtype, word) if span else None, names_dtype=bool(rest))


def _shape(text: str, word: str) -> tuple[int, ...]:
    inner = re.sub(r"^(shape\s*=\s*|torch\.size(?=\())", "", text)
    while inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip()
    sizes = re.split(r"\s*[x\u00d7*,\uff0c]\s*|\s+", inner.rstrip(", ")) if inner else []
    if not text or not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        several = re.search(r"[])]\w*\s*,\s*[\[(]", text)
        raise InputError(f"--input {word} is not a shape", "Give one --input per argument." if several else _FORMS)
    if len(sizes) > limits.RANK:
        raise InputError(f"--input {word} has {len(sizes)} dimensions, and the limit is {limits.RANK}")
    return tuple(map(int, sizes))


def _span(text: str, dtype: torch.dtype, word: str) -> tuple[float, float]:
    integral = TensorSpec((), dtype).is_integral
    try:
        low, high = map(int if integral else float, text.split(".."))
    except ValueError:
        low = high = 0
    if dtype == torch.bool:
        least, most = 0.0, 2.0
    elif integral:
        least, most = torch.iinfo(dtype).min, min(torch.iinfo(dtype).max + 1, 2**63 - 1)
    else:
        least, most = torch.finfo(dtype).min, torch.finfo(dtype).max
    if not least <= low < high <= most:
        raise InputError(
            f"--input {word} does not give a valid range of {SHORT_NAMES[dtype]} values",
            "Write LOW..HIGH, where LOW is included and HIGH is not, such as 0..30522.",
        )
    return low, high
