"""Which module each node came from, as far as the exporter says."""

from __future__ import annotations

import ast
import keyword
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from onnx import GraphProto, NodeProto
from torch import nn

from unjit.converter.sources.flat.paths import Path
from unjit.converter.sources.onnx.structure import all_nodes

_DEEPEST = 32
_TAKEN = frozenset(dir(nn.Module()))


def to_path(dotted: str) -> Path:
    """`layer1.0.conv`, as names that a module can give its members."""
    return tuple(map(_member_name, filter(None, dotted.split("."))))[:_DEEPEST]


def _member_name(text: str) -> str:
    name = re.sub(r"\W+|^__+", "_", text, flags=re.ASCII)
    return name + "_" * (name in _TAKEN or keyword.iskeyword(name))


class Scopes:
    """`called` are the modules that have a `forward`, unlike a `ModuleList`. `classes` are known only from dynamo."""

    def __init__(self, graph: GraphProto) -> None:
        self.called: set[Path] = set()
        self.classes: dict[Path, str] = {}
        self._first_calls: dict[Path, Path] = {}
        self._first_calls = self._find_repeats(graph)

    def of(self, node: NodeProto) -> Path | None:
        calls, classes = _from_metadata(node) or (calls_in_name(node.name), [])
        if calls is None:
            return None
        calls = [self._as_first_call(path) for path in calls]
        self.called.update(calls)
        self.classes.update(zip([(), *calls], classes, strict=False))
        return calls[-1] if calls else ()

    def _as_first_call(self, path: Path) -> Path:
        for length in range(len(path), 0, -1):
            if first := self._first_calls.get(path[:length]):
                return self._as_first_call(first + path[length:])
        return path

    def _find_repeats(self, graph: GraphProto) -> dict[Path, Path]:
        """Map each repeated call of a module to its first.

        The TorchScript exporter names the second call of `relu` `relu_1`. An author might use that name too, so the
        nodes must also be equal.
        """
        weights = {tensor.name for tensor in graph.initializer}
        weights |= {name for node in graph.node if node.op_type == "Identity" for name in node.output}
        contents: defaultdict[Path, list[tuple[str, ...]]] = defaultdict(list)
        for node in all_nodes(graph.node):
            for path in () if node.op_type == "Constant" else calls_in_name(node.name) or ():
                settings = (str(attribute) for attribute in node.attribute if not attribute.HasField("g"))
                contents[path].append((node.op_type, *filter(weights.__contains__, node.input), *settings))
        firsts = {path: (*path[:-1], re.sub(r"_\d+$", "", path[-1])) for path in contents}
        return {
            path: first for path, first in firsts.items() if first != path and contents.get(first) == contents[path]
        }


def calls_in_name(name: str) -> list[Path] | None:
    """The calls that lead to `/layer1/layer1.0/conv1/Conv`. An item of a container repeats the container's name."""
    if not name.startswith("/"):  # TensorFlow's names have slashes too, but a scope for every op
        return None
    calls: list[Path] = []
    path: Path = ()
    before = ""
    for step in filter(None, name.split("/")[:-1]):
        path += to_path(step.removeprefix(f"{before}.") if before else step)
        calls.append(path[:_DEEPEST])
        before = step
    return list(filter(None, calls))


def _from_metadata(node: NodeProto) -> tuple[list[Path], list[str]] | None:
    """The dynamo exporter lists the root, the modules by their full names, and then the op."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    names, classes = (_strings(notes.get(f"pkg.torch.onnx.{key}")) for key in ("name_scopes", "class_hierarchy"))
    if len(names) < 2 or names[0] == "_empty_nn_module_stack_from_metadata_hook":
        return None
    calls: list[Path] = [()]
    for path in filter(None, map(to_path, names[:-1])):
        is_below = len(path) > len(calls[-1]) and path[: len(calls[-1])] == calls[-1]
        calls.append(path if is_below else (*calls[-1], path[-1])[:_DEEPEST])  # else it is shared with another parent
    return calls[1:], classes[:-1] if len(classes) == len(calls) + 1 else []


def _strings(text: str | None) -> list[str]:
    with suppress(ValueError, SyntaxError, RecursionError, TypeError):
        items: Iterable[object] = ast.literal_eval(text or "[]")
        return list(map(str, items))
    return []
