"""Give a loaded file's ops the meaning that they had when it was saved, where none of torch's upgraders does."""

from __future__ import annotations

import re
import zipfile
from typing import Any

import torch

_MEANINGS = """
def is_complex(x: Tensor):
    return x.is_complex()

def either_is_complex(x: Tensor, window: Tensor):
    return x.is_complex() or window.is_complex()

def as_complex(x: Tensor):
    return x if x.is_complex() else torch.view_as_complex(x.contiguous())

def div(x: Tensor, y: Tensor):
    return x.true_divide(y) if x.is_floating_point() or y.is_floating_point() else x.divide(y, rounding_mode="trunc")

def div_number(x: Tensor, y: number):
    is_float = x.is_floating_point() or isinstance(y, float)
    return x.true_divide(y) if is_float else x.divide(y, rounding_mode="trunc")

def floor_divide(x: Tensor, y: Tensor):
    return x.div(y, rounding_mode="trunc")

def floor_divide_(x: Tensor, y: Tensor):
    return x.div_(y, rounding_mode="trunc")

def floor_divide_number(x: Tensor, y: number):
    return x.div(y, rounding_mode="trunc")

def floor_divide__number(x: Tensor, y: number):
    return x.div_(y, rounding_mode="trunc")
"""


def restore_early_meanings(unit: Any, archive: zipfile.ZipFile, code: bytes) -> None:
    """An archive does not say which torch saved it, but two changes of its format tell roughly.

    It has a record of its byte order since 2.1, and a table of strings in its debug records since 1.12.
    """
    has_spectra, divides = b"stft" in code, b"torch.floor_divide" in code
    version = int(archive.read(next(n for n in archive.namelist() if re.fullmatch(r"[^/]*/(\.data/)?version", n))))
    if not (has_spectra or divides or version < 4):
        return
    is_before_2_1 = not any(name.endswith("/byteorder") for name in archive.namelist())
    debug = [name for name in archive.namelist() if name.endswith(".py.debug_pkl") and is_before_2_1]
    truncates = divides and debug and not any(b"FORMAT_WITH_STRING_TABLE" in archive.read(name) for name in debug)
    graphs, meanings = [function.graph for function in unit.get_functions()], torch.jit.CompilationUnit(_MEANINGS)

    def before(graph: Any, node: Any, name: str, *args: Any) -> Any:
        with graph.insert_point_guard(node):
            return graph.insertGraph(getattr(meanings, name).graph, list(args))[0]

    has_pairs = is_before_2_1
    for graph in graphs if has_spectra else ():
        # Before 2.0, `stft` gave pairs of floats unless it was told otherwise, and `istft` took such.
        for node in (*graph.findAllNodes("aten::stft"), *graph.findAllNodes("prim::CallFunction")):
            given = _arguments_of_stft(node, unit)
            if "return_complex" in given and given["return_complex"].type().kind() == "NoneType":
                x, window, has_pairs = given.get("self") or given["input"], given["window"], True
                test = ("either_is_complex", x, window) if window.type().kind() == "TensorType" else ("is_complex", x)
                node.replaceInput(list(given).index("return_complex"), before(graph, node, *test))
    for graph in graphs:
        for node in graph.findAllNodes("aten::istft"):
            if has_pairs or node.inputsAt(0).node().kind() in ("aten::stack", "aten::view_as_real"):
                node.replaceInput(0, before(graph, node, "as_complex", node.inputsAt(0)))
        # `//` rounded toward zero until 1.13. torch upgrades `/` of integers in methods, and not in functions.
        for name in ("floor_divide", "floor_divide_") * bool(truncates) + ("div",) * (version < 4):
            for node in (node for node in graph.findAllNodes(f"aten::{name}") if _divides_a_tensor(node)):
                own = name + "_number" * (node.inputsAt(1).type().kind() != "TensorType")
                node.output().replaceAllUsesWith(before(graph, node, own, *node.inputs()))
                node.destroy()


def _divides_a_tensor(node: Any) -> bool:
    return bool(node.inputsSize() == 2 and node.inputsAt(0).type().kind() == "TensorType")


def _arguments_of_stft(node: Any, unit: Any) -> dict[str, Any]:
    """By name, if the node is that op, or a call of torch's function around it."""
    if node.kind() == "aten::stft":
        names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
    elif re.fullmatch(r"__torch__\.torch\.functional\.(\w+\.)?stft", name := node.inputsAt(0).type().annotation_str):
        names = ["", *(argument.name for argument in unit.find_function(name).schema.arguments)]
    else:
        return {}
    return dict(zip(names, node.inputs(), strict=True))
