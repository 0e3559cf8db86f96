"""Put together the standalone script that runs a target: its ports, the runtime's `start`, and `frame.py`."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unjit.converter.output.assembling import assembled, docstring_of
from unjit.converter.targets.interface import Written
from unjit.converter.targets.results import Port

_USAGE = """\
    python {script} [INPUT.npy]... [-o OUTPUTS.npz]

From Python, `load()` returns a function of arrays. They have the torch model's axis order, unless --image was given.
INPUTS and OUTPUTS below give each array's `shape` and `dtype`, and the runtime's own where those differ.

A size that has a name is free: x_2 is axis 2 of the argument x. The model is right only at sizes that meet the
CONDITIONS, for inputs within their `range` and `values`, and while its last output, if ALARMS lists one, is all zeros.
This script checks all three, and an app must do the same. An output with a `counted` entry ends in filler. Each pair
[axis, i] in that entry says that the real length of the axis is element i of the output listed in COUNTS.
"""


def script_text(script: str, starter: Path, written: Written) -> str:
    title, _, about = docstring_of(starter).partition("\n\n")
    tables = [
        _table("INPUTS", map(_row, written.inputs)),
        _table("OUTPUTS", map(_row, written.outputs)),
        _table("COUNTS", map(_row, filter(None, [written.counts]))),
        _table("ALARMS", map(_row, filter(None, [written.alarm]))),
        _table("CONDITIONS", map(_literal, written.conditions)),
        _table("FORMULAS", (": ".join(map(_literal, item)) for item in written.formulas.items()), "{}"),
        f"SETTINGS = {written.settings}",
    ]
    parts = [Path(__file__).with_name(f"{name}.py") for name in ("shapes", "arrays", "frame")]
    return assembled(f"{title}\n\n{_USAGE.format(script=script)}\n{about}", ["\n".join(tables), starter, *parts])


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _row(port: Port) -> str:
    return _literal({key: value for key, value in vars(port).items() if value is not None})


def _table(name: str, rows: Iterable[str], brackets: str = "[]") -> str:
    lines = [f"    {row}," for row in rows]
    return ("\n" if lines else "").join([f"{name} = {brackets[0]}", *lines, brackets[1]])
