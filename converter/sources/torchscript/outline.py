"""Describe a TorchScript archive from its text and its records alone. This does not import torch."""

from __future__ import annotations

import ast
import importlib.util
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unjit.converter.errors import InputError, UnjitError
from unjit.converter.results import Inspection, ModuleSummary
from unjit.converter.sources.files import touches_files
from unjit.converter.sources.interface import Parameter, Signature
from unjit.converter.sources.torchscript.archive import Archive, op_named
from unjit.converter.sources.torchscript.reading.pickles import Made, parts_of
from unjit.converter.sources.torchscript.reading.syntax import dotted, scalar
from unjit.converter.sources.torchscript.reading.unit import Declaration, Unit
from unjit.passes.ir.types import Member

_SHORT_NAMES = {
    "Float": "f32",
    "Double": "f64",
    "Half": "f16",
    "Long": "i64",
    "Int": "i32",
    "Byte": "u8",
    "Bool": "bool",
}
# The ops of a trace that are not in torch's list of its native functions.
_TRACED_BUILTINS = {"prim::NumToTensor", "aten::size", "aten::device", "aten::Int", "aten::ScalarImplicit"}
_NOT_TRACED = re.compile(
    r"(?m)^ *(if|for|while|with) |^    [\w.]+\.\w+ = |^def |^class \w+[:(](?!Module\))"
    r"| : Final|__setstate__|hooks__|torch\.classes\."
)
_PADS = re.compile(r"aten::(constant_pad_nd|(reflection|replication)_pad\dd)")

Contents = tuple[list[str], list[Made]]  # the ops and the tensors in the methods of a class


def signatures(unit: Unit) -> dict[str, Signature]:
    """Of the public methods, the main one first."""
    methods = _root_class(unit).methods
    return {
        name: Signature(
            name,
            tuple(Parameter(each.name, str(each.type), _shown(each.default)) for each in methods[name].arguments[1:]),
            str(methods[name].result),
        )
        for name in sorted(methods, key=lambda name: name != "forward")
        if not name.startswith("_")
    }


def _root_class(unit: Unit) -> Declaration:
    if (found := _module_class(unit, unit.archive.root)) is None:
        raise InputError(f"{unit.archive.path} is damaged: it does not define its module {unit.archive.root.maker}")
    return found


def _module_class(unit: Unit, record: Any) -> Declaration | None:
    found = unit.find(record.maker) if isinstance(record, Made) else None
    return found if isinstance(found, Declaration) and found.form == "Module" else None


def _shown(default: Any) -> str | None:
    if isinstance(default, Member):
        return f"{default.enum.name}.{default.name}"
    if isinstance(default, Made):
        return f"torch.device({default.args[0]!r})" if default.maker == "torch.device" else "tensor(...)"
    return None if default is ... else repr(default)


def outline(archive: Archive) -> tuple[Inspection, bool]:
    """With it, whether that is all there is to say: the file is a trace of torch's own ops, which nothing blocks."""
    unit, recorded = Unit(archive), _recorded(archive)
    is_traced = "traced_inputs.pkl" in archive.records and recorded != {}
    kind = "TorchScript" + ", traced" * is_traced + ", for the lite interpreter" * archive.is_lite
    methods = list(map(str, signatures(unit).values()))
    found = Inspection(archive.path, kind, archive.path.stat().st_size, methods, recorded or {}, archive.extra_files)
    ops = Counter[str]()
    _add_module(unit, archive.root, "", found.modules, ops, {})
    found.ops = dict(ops.most_common())
    is_frozen = not isinstance(archive.root.state, dict) or "training" not in archive.root.state
    is_plain = recorded is not None and not is_frozen and not any(map(_NOT_TRACED.search, archive.code.values()))
    return found, is_plain and not any(map(touches_files, archive.ops)) and set(archive.ops) <= _known_ops()


def _recorded(archive: Archive) -> dict[str, list[str]] | None:
    """None unless each recorded input is a tensor of a usual dtype."""

    def spec(record: Made) -> str:
        storage, _, shape, *_ = record.args
        dtype = _SHORT_NAMES[storage.args[1].maker.removeprefix("torch.").removesuffix("Storage")]
        return ("x".join(map(str, shape)) or "[]") + f":{dtype}" * (dtype != "f32" or len(shape) < 2)

    if "traced_inputs.pkl" not in archive.records:
        return {}
    try:
        return {str(name): list(map(spec, args)) for name, args in archive.unpickle("traced_inputs.pkl").items()}
    except (UnjitError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _known_ops() -> set[str]:
    """torch ships the list that its ops are generated from."""
    package = importlib.util.find_spec("torchgen")
    files = Path(package.origin).parent.glob("packaged/ATen/native/*.yaml") if package and package.origin else ()
    names = re.findall(r"(?m)^- func: (\w+)", "".join(file.read_text("utf-8") for file in files))
    return _TRACED_BUILTINS | {f"aten::{name}" for name in names}


def _add_module(
    unit: Unit,
    record: Made,
    path: str,
    modules: list[ModuleSummary],
    ops: Counter[str],
    known: dict[Declaration, Contents],
) -> set[Made]:
    """Returns its weights, and those of its children."""
    declaration = _module_class(unit, record)
    assert declaration
    modules.append(summary := ModuleSummary(path, declaration.name.rpartition(".")[2], 0))
    is_named = isinstance(record.state, dict) and "__setstate__" not in declaration.methods
    fields = record.state if is_named else dict(enumerate(parts_of(record.state) or [record.state]))
    names = {*declaration.lists.get("__parameters__", ()), "weight", "bias", "_packed_params"}
    weights: set[Made] = set()
    for name, value in fields.items():
        if _module_class(unit, value):
            weights |= _add_module(unit, value, f"{path}.{name}" if path else str(name), modules, ops, known)
        elif name in names or not is_named:
            weights.update(_tensors(value))
    if declaration not in known:
        known[declaration] = _contents(unit, declaration)
    ops.update(known[declaration][0])
    weights.update(known[declaration][1])
    summary.parameters = sum(math.prod(weight.args[2]) for weight in weights)
    return weights


def _contents(unit: Unit, declaration: Declaration) -> Contents:
    ops: list[str] = []
    constants: list[Made] = []
    for method in declaration.methods.values():
        with unit.reading(method.package, method.tree):
            for node in (node for statement in method.tree.body for node in ast.walk(statement)):
                if isinstance(node, ast.Call) and (op := _op(node)) and not op.startswith("aten::forward"):
                    ops.append(op)
                elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "CONSTANTS":
                    constants += _tensors(unit.literal(node))
    return ops, constants


def _tensors(value: Any) -> Iterator[Made]:
    if isinstance(value, Made) and value.maker.endswith(("_rebuild_tensor_v2", "_rebuild_qtensor")):
        shape = value.args[2] if isinstance(value.args, tuple) and len(value.args) > 2 else None
        yield from [value] * (isinstance(shape, tuple) and all(type(size) is int for size in shape))
    else:
        yield from (tensor for part in parts_of(value) for tensor in _tensors(part))


def _op(call: ast.Call) -> str | None:
    """Under the name that `canonical` gives it."""
    found = re.fullmatch(r"(?:torch|ops\.(\w+))\.(\w+)", dotted(call.func))
    name = op_named(*found.groups()) if found and found[2] != "device" else None
    if name in ("aten::_convolution", "aten::_convolution_mode") and len(call.args) > 6:
        return f"aten::conv{'_transpose' * (scalar(call.args[6]) is True)}{len(getattr(call.args[3], 'elts', ()))}d"
    return "aten::pad" if name and _PADS.fullmatch(name) else name
