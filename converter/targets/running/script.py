"""Put together the standalone script that runs a target: its ports, the runtime's `start`, and `frame.py`."""

from __future__ import annotations

import itertools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from unjit.converter.targets.interface import Written
from unjit.converter.targets.results import Port

_USAGE = """\
    python {script} [INPUT.npy]... [-o OUTPUTS.npz]

From Python, `load()` returns a function of arrays. They have the axes of the torch model, in its order: an image
is NCHW. Each port below has its `shape` and `dtype` there, and the runtime's own where those differ.

The model is right only for inputs within their `range` and `values`, and only while its last output, if ALARMS lists
one, is all zeros. This script checks both, and an app must do the same.
"""


def script_text(script: str, starter: Path, written: Written) -> str:
    doc, own_imports, start = _parts(starter)
    _, shared_imports, frame = _parts(Path(__file__).with_name("frame.py"))
    title, _, about = doc.partition("\n\n")
    imports = sorted({*own_imports, *shared_imports}, key=lambda line: (line.startswith("from"), line.lower()))
    standard = [line for line in imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    tables = {
        "INPUTS": written.inputs,
        "OUTPUTS": [port for port in written.outputs if not port.alarms],
        "ALARMS": [port for port in written.outputs if port.alarms],
    }
    sections = [
        f'"""{title}\n\n{_USAGE.format(script=script)}\n{about}"""',
        "\n".join(standard),
        "\n".join(line for line in imports if line not in standard),
        "\n".join([*itertools.starmap(_table, tables.items()), f"SETTINGS = {written.settings}\n"]),
        f"{start}\n",
        frame[frame.index("def load") :],
    ]
    return "\n\n".join(sections) + "\n"


def _parts(path: Path) -> tuple[str, list[str], str]:
    """A module's docstring, its imports, and the rest."""
    _, doc, code = path.read_text().split('"""', 2)
    imports = list(re.finditer(r"^(?:import|from) .*", code, re.MULTILINE))
    return doc, [found[0] for found in imports if "__future__" not in found[0]], code[imports[-1].end() :].strip()


def _table(name: str, ports: Sequence[Port]) -> str:
    rows = [json.dumps({key: value for key, value in vars(port).items() if value is not None}) for port in ports]
    return "\n".join([f"{name} = [", *(f"    {row}," for row in rows), "]"]) if rows else f"{name} = []"
