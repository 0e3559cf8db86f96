"""`.pnnx.param`, a line of text per node, and `.pnnx.bin`, an uncompressed zip with each weight's raw bytes.

    7767517
    NODES OPERANDS
    TYPE NAME INPUTS OUTPUTS operands... param=value... @weight=(2,3)f32... $keyword=operand... #operand=(1,?)f32...

A weight's entry in the zip is `NAME.weight`.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from unjit.converter.inputs.specs import SHORT_NAMES
from unjit.converter.targets.pnnx.graph import EXPRESSION, Graph, Node, Operand

PARAM, BIN = "model.pnnx.param", "model.pnnx.bin"
_MAGIC = "7767517"
_DTYPES = {name: dtype for dtype, name in SHORT_NAMES.items()}
_DTYPE_WORDS = {getattr(torch, word): f"torch.{word}" for word in ("float", "double", "half", "short", "int", "long")}
_WORDS = {"None": None, "True": True, "False": False}


def write(graph: Graph, folder: Path) -> None:
    numbers = {operand: index for index, operand in enumerate(out for node in graph for out in node.outputs)}
    lines = [_MAGIC, f"{len(graph)} {len(numbers)}", *(" ".join(_fields(node, numbers)) for node in graph)]
    (folder / PARAM).write_bytes("".join(f"{line}\n" for line in lines).encode())
    with zipfile.ZipFile(folder / BIN, "w") as archive:
        for node in graph:
            for key, weight in sorted(node.weights.items()):
                flat = weight.detach().resolve_conj().contiguous().as_strided((weight.numel(),), (1,))
                archive.writestr(zipfile.ZipInfo(f"{node.name}.{key}"), flat.view(torch.uint8).numpy().data)


def _fields(node: Node, numbers: dict[Operand, int]) -> Iterator[str]:
    operands = [*node.inputs, *node.outputs]
    yield f"{node.type:<24} {node.name:<24} {len(node.inputs)} {len(node.outputs)}"
    yield from (str(numbers[operand]) for operand in operands)
    yield from (f"{key}={spelled(value)}" for key, value in sorted(node.params.items()))
    yield from (f"@{key}={_form(weight.shape, weight.dtype)}" for key, weight in sorted(node.weights.items()))
    yield from (f"${key}={numbers[operand]}" for key, operand in node.keys.items())
    yield from (f"#{numbers[each]}={_form(each.sizes, each.dtype)}" for each in operands if each.dtype and each.sizes)


def _form(sizes: tuple[int | None, ...], dtype: torch.dtype) -> str:
    return f"({','.join('?' if size is None else str(size) for size in sizes)}){SHORT_NAMES[dtype]}"


def spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(spelled, value))})"
    if isinstance(value, torch.dtype):
        return _DTYPE_WORDS.get(value, str(value))
    if isinstance(value, complex):
        return f"{value.real!r}{value.imag:+}j"
    return "".join(str(value).split())


def read(param: Path, weights: Path) -> Graph:
    magic, _counts, *lines = param.read_text(encoding="utf-8").splitlines()
    if magic != _MAGIC:
        raise ValueError(f"{param} is not a pnnx graph")
    operands: dict[str, Operand] = {}
    with zipfile.ZipFile(weights) as archive:
        return [_node(line.split(), operands, archive) for line in lines]


def _node(fields: list[str], operands: dict[str, Operand], archive: zipfile.ZipFile) -> Node:
    type, name, inputs, outputs, *rest = fields
    node = Node(type, name, [operands[rest.pop(0)] for _ in range(int(inputs))])
    node.outputs = [operands.setdefault(rest.pop(0), Operand()) for _ in range(int(outputs))]
    for key, _, text in (field.partition("=") for field in rest):
        if key[0] == "@":
            sizes, dtype = _parsed_form(text)
            data = bytearray(archive.read(f"{name}.{key[1:]}"))
            flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
            node.weights[key[1:]] = flat.view(sizes)
        elif key[0] == "$":
            node.keys[key[1:]] = operands[text]
        elif key[0] == "#":
            operands[key[1:]].sizes, operands[key[1:]].dtype = _parsed_form(text)
        else:
            node.params[key] = text if type == EXPRESSION or key == "expr" else parsed(text)
    return node


def _parsed_form(text: str) -> tuple[tuple[Any, ...], torch.dtype]:
    sizes, _, suffix = text[1:].partition(")")
    return tuple(None if size == "?" else int(size) for size in sizes.split(",") if size), _DTYPES[suffix]


def parsed(text: str) -> Any:
    if text.startswith("("):
        return tuple(parsed(item) for item in text[1:-1].split(",") if item)
    if text.startswith("torch."):
        return getattr(torch, text.removeprefix("torch."))
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"-?(\d[\d.e+-]*j?|inf|nan)", text):
        return complex(text) if text.endswith("j") else float(text)
    return _WORDS.get(text, text)
