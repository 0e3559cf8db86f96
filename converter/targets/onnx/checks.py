"""Make the file itself raise an error, in any runtime and with any options.

ONNX has no assertion. A check looks up index 1 in a table of one zero if its condition fails, and is named after the
condition, which a runtime's message quotes. The zero is added to something that the results need, so no optimisation
can drop it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from unjit.converter.targets.onnx.file import needed_ops
from unjit.converter.targets.onnx.model import Model
from unjit.converter.targets.ports import Ports, is_trivial
from unjit.passes.ir.sizes import Term, is_free
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Origin


def _zeros(out: Model, fails: Node | str, text: str) -> str:
    """A zero for each element of `fails`. The runtime raises an error, quoting `text`, if any is true."""
    table, name = torch.zeros(1, dtype=torch.int64), f"the model requires that {text}."  # start.py looks for this
    return out.several("Gather", 1, table, out.cast(fails, torch.int64), name=name)[0]


def _place(origin: Origin | None) -> str:
    return f"{origin.op} in {origin.module or 'forward'}" if origin else "forward"


def checked(out: Model, x: Node, fails: Node | str, demand: str) -> str:
    """The integers `x` unchanged. The runtime raises an error that quotes `demand` if any of `fails` is true."""
    zeros = _zeros(out, fails, f"{_place(out.current.origin if out.current else None)} gets {demand}")
    return out.add("Add", x, zeros if x.dtype == torch.int64 else out.cast(zeros, x.dtype))


def bounded(out: Model, node: Node) -> str:
    (x,) = node.inputs
    low, high = (
        make.binary(test, make.cast(x, torch.int64), node[end]) for test, end in (("lt", "low"), ("gt", "high"))
    )
    demand = "indices within their axis" if is_free(node.attrs) else f"integers from {node['low']} to {node['high']}"
    return checked(out, x, out.add("Or", low, high), f"anything but {node['case']}" if node["case"] else demand)


def with_guards(out: Model, ports: Ports, results: Sequence[str]) -> list[str]:
    """Test the sizes before any layer reads an input, and the guards on values before any result is given."""
    guards = zip(ports.guards, ports.texts, strict=True)
    tests = [(guard.condition, text) for guard, text in guards if guard.is_choice or not is_trivial(guard)]
    early = [_zeros(out, _fails(out, condition), text) for condition, text in tests]
    early += [
        _zeros(out, out.add("Not", out.add("Equal", reading, out.number(size))), text)
        for reading, size, text in ports.equalities
    ]
    entries = {entry: node for node, entry in out.entries.items() if early and is_free(node.shape)}
    for entry, node in entries.items():
        gate = out.producers[_gated(out, out.input_names[node], early)]
        out.producers[entry] = gate._replace(outputs=[entry])
        del out.aliases[entry]

    def is_behind(result: str) -> bool:
        return not early or any(op.outputs[0] in entries for op in needed_ops(out, [result]))

    return [behind_guards(out, result if is_behind(result) else _gated(out, result, early)) for result in results]


def behind_guards(out: Model, result: str) -> str:
    """`result` unchanged, but computed only after the current block's guards on values have been checked."""
    zeros = [
        _zeros(out, _fails(out, guard.condition), f"{_place(guard.origin)} gets values that it accepts")
        for guard in out.graph.guards.listed()
        if guard.condition.from_data and (guard.origin.scope if guard.origin else ()) == out.scope
    ]
    return _gated(out, result, zeros) if zeros else result


def _fails(out: Model, condition: Term) -> str:
    """Negate in the graph. A symbolic negation would simplify to false, since the guard is assumed to hold."""
    return out.add("Not", make.cast(condition, torch.bool))


def _gated(out: Model, x: str, zeros: Sequence[str]) -> str:
    """The same tensor, once the zeros have been computed."""
    shape = functools.reduce(functools.partial(out.add, "Add"), [*zeros, out.add("Shape", x)])
    return out.add("Reshape", x, shape)
