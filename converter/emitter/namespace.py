"""The names at the top level of `model.py`, and how its types and stored values are written."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from unjit.converter.emitter import syntax
from unjit.converter.runtime.stored import rebuild
from unjit.passes.ir import Method, Module
from unjit.passes.ir.types import Class, Instance, Member, Type

# What generated code may use, and the line that imports it.
IMPORTS = {
    "ctypes": "import ctypes",
    "itertools": "import itertools",
    "json": "import json",
    "math": "import math",
    "warnings": "import warnings",
    "OrderedDict": "from collections import OrderedDict",
    "Enum": "from enum import Enum",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "NamedTuple": "from typing import NamedTuple",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nnq": "import torch.ao.nn.quantized as nnq",
    "nnqd": "import torch.ao.nn.quantized.dynamic as nnqd",
    "nniq": "import torch.ao.nn.intrinsic.quantized as nniq",
    "safe_open": "from safetensors import safe_open",
    "Tensor": "from torch import Tensor",
    "nn": "from torch import nn",
    "PackedSequence": "from torch.nn.utils.rnn import PackedSequence",
}
OWN_NAMES = {"Model", "load", "read_weights", "SkipInit", "WEIGHTS", "annotations", "torchvision", "torchaudio"}
_PLAIN_TYPES = {"number": "float", "Device": "torch.device", "dtype": "torch.dtype"}
_LARGEST_LITERAL = 16  # elements of a tensor that is written out


class Namespace:
    """Hands out every global name, so that none clashes or hides a built-in."""

    def __init__(self) -> None:
        self.taken = {*IMPORTS, *OWN_NAMES, *vars(builtins)}
        self.support: dict[str, str] = {}  # the source of our own functions that the model calls
        self.constants: list[ast.Assign] = []
        self._names: dict[Class | Method, str] = {}

    def reserve(self, wish: str) -> str:
        name = syntax.unused_name(syntax.to_identifier(wish), self.taken)
        self.taken.add(name)
        return name

    def default(self, parameter: str, value: Any) -> ast.expr:
        """A parameter's default. One that is built, or could be changed, gets a name of its own."""
        python = self.value(value)
        if not isinstance(python, (ast.Call, ast.List, ast.Dict)):
            return python
        for constant in self.constants:
            if syntax.same(constant.value, python):
                return constant.targets[0]
        self.constants.append(syntax.assign(syntax.name(self.reserve(f"DEFAULT_{parameter.upper()}")), python))
        return self.constants[-1].targets[0]

    def name_of(self, definition: Class | Method) -> str:
        if isinstance(definition, Method) and definition.owner is not None:
            is_module = isinstance(definition.owner, Module)
            return syntax.to_identifier(definition.name) + (
                "" if is_module or syntax.is_identifier(definition.name) else "_"
            )
        if isinstance(definition, Class) and definition.is_imported:
            return definition.name
        if definition not in self._names:
            self._names[definition] = self.reserve(definition.name)
        return self._names[definition]

    def function(self, function: Callable[..., Any]) -> ast.expr:
        """A function of torch's, or one of ours, whose source then joins the file."""
        name = function.__name__
        for prefix, package in (("F", F), ("torch", torch), ("nn.utils.rnn", torch.nn.utils.rnn)):
            if getattr(package, name, None) is function:
                return syntax.name(f"{prefix}.{name}")
        if name not in self.support:
            self.taken.add(name)
            self.support[name] = source = inspect.getsource(function)
            home = vars(sys.modules[function.__module__])
            for used in dict.fromkeys(node.id for node in syntax.names_in(ast.parse(source))):
                if inspect.isfunction(home.get(used)) and home[used].__globals__["__package__"] == home["__package__"]:
                    self.function(home[used])
        return syntax.name(name)

    def annotation(self, type: Type) -> ast.expr:
        if type.definition:
            return syntax.name(self.name_of(type.definition))
        items = [self.annotation(item) for item in type.items]
        if type.name in ("Optional", "Union"):
            union, *others = [*items, *[syntax.literal(None)] * (type.name == "Optional")]
            for other in others:
                union = ast.BinOp(union, ast.BitOr(), other)
            return union
        if type.name == "None":
            return syntax.literal(None)
        plain = syntax.name(_PLAIN_TYPES.get(type.name, type.name))
        return syntax.subscript(plain, syntax.one_or_tuple(items)) if items else plain

    def value(self, value: Any, stored: Callable[[Any], ast.expr] | None = None) -> ast.expr:
        """Any stored value. `stored` gives the Python for a tensor or an object that cannot be written out."""
        match value:
            case Member():
                return syntax.attribute(syntax.name(self.name_of(value.enum)), value.name)
            case Instance():
                fields = {syntax.to_identifier(name): self.value(item, stored) for name, item in value.fields.items()}
                cls = syntax.name(self.name_of(value.definition))
                if value.definition.kind == "namedtuple":
                    return syntax.call(cls, **fields)
                return syntax.call(self.function(rebuild), cls, **fields)
            case dict():
                return ast.Dict(
                    [self.value(key, stored) for key in value], [self.value(v, stored) for v in value.values()]
                )
            case list():
                return syntax.list_of(self.value(item, stored) for item in value)
            case tuple():
                return syntax.tuple_of(self.value(item, stored) for item in value)
            case torch.Tensor() | torch.ScriptObject() if stored:
                return stored(value)
            case torch.Tensor():
                return tensor_literal(value)
        return syntax.literal(value)


def is_small(tensor: Any) -> bool:
    """Whether `tensor_literal` gives back this very tensor, and is short enough to read."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return False
    is_plain = tensor.stride() == torch.empty(tensor.shape, device="meta").stride() and not tensor.is_complex()
    return tensor.numel() <= _LARGEST_LITERAL and is_plain


def tensor_literal(tensor: torch.Tensor) -> ast.expr:
    usual = torch.float32 if tensor.is_floating_point() or not tensor.numel() else torch.tensor(tensor.tolist()).dtype
    dtype = {} if tensor.dtype == usual else {"dtype": syntax.literal(tensor.dtype)}
    if not tensor.numel():
        return syntax.call("torch.zeros", *map(syntax.literal, tensor.shape), **dtype)
    return syntax.call("torch.tensor", syntax.literal(_shortest(tensor.tolist(), tensor.dtype)), **dtype)


def _shortest(numbers: Any, dtype: torch.dtype) -> Any:
    """0.485 rather than 0.48500001430511475: the fewest digits that give the same bits in this dtype."""
    if isinstance(numbers, list):
        return [_shortest(item, dtype) for item in numbers]
    if not isinstance(numbers, float):
        return numbers
    rounded = (float(f"{numbers:.{digits}g}") for digits in range(1, 10))
    return next((short for short in rounded if torch.tensor(short, dtype=dtype).item() == numbers), numbers)
