"""Join source files of unjit into one script that stands alone."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_IMPORT = re.compile(r"^(?:import (\S+.*)|from (\S+) import (\([^)]*\)|.*))", re.MULTILINE)


def docstring_of(path: Path) -> str:
    return path.read_text(encoding="utf-8").split('"""', 2)[1]


def assembled(docstring: str, parts: Sequence[Path | str]) -> str:
    """Each part is a file or some code. The files' imports are gathered at the top, less those of each other."""
    modules: set[str] = set()
    members: dict[str, set[str]] = defaultdict(set)
    bodies = []
    for part in parts:
        code = part if isinstance(part, str) else part.read_text(encoding="utf-8").split('"""', 2)[2]
        for module, origin, names in _IMPORT.findall(code):
            if module:
                modules.add(module)
            elif not origin.startswith("unjit."):
                members[origin].update(re.findall(r"\w+", names))
        bodies.append(_IMPORT.sub("", code).strip())
    lines = [f"import {module}" for module in sorted(modules, key=str.lower)]
    lines += [
        f"from {origin} import {', '.join(sorted(names, key=_as_isort))}" for origin, names in sorted(members.items())
    ]
    groups = ("\n".join(line for line in lines if _group(line) == group) for group in range(3))
    gap = "\n" * (3 if bodies[0].startswith(("def ", "class ", "@")) else 2)
    return "\n\n".join([f'"""{docstring}"""', *filter(None, groups)]) + gap + "\n\n\n".join(bodies) + "\n"


def _as_isort(name: str) -> tuple[bool, bool, str]:
    return not (name.isupper() and len(name) > 1), not name[0].isupper(), name


def _group(line: str) -> int:
    package = line.split()[1].partition(".")[0]
    return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2
