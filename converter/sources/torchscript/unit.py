"""The functions and classes that a TorchScript archive defines."""

from __future__ import annotations

import ast
import re
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any


class Unit:
    """The definitions in one archive. A loaded module alone gives no way to reach them."""

    def __init__(self, compiled: Any, file: Path) -> None:
        self._compiled = compiled
        self._file = file

    @cached_property
    def _functions(self) -> dict[str, Any]:
        return {function.qualified_name: function for function in self._compiled.get_functions()}

    def function(self, qualified_name: str) -> Any:
        """A function, or a method of a class as `class.method`. None if the archive does not define it."""
        return self._functions.get(qualified_name)

    def enum_members(self, qualified_name: str) -> dict[str, Any]:
        """PyTorch has no call for these, so they are read from the archive's text."""
        pairs = (line.split(" = ", 1) for line in self._class_body(qualified_name))
        return {member: ast.literal_eval(value) for member, value in pairs}

    def attribute_names(self, qualified_name: str) -> list[str]:
        """Those of a module's class, from the archive's text as well."""
        return [
            found[1] for line in self._class_body(qualified_name) if (found := re.match(r"(\w+) : (?!Final)", line))
        ]

    def _class_body(self, qualified_name: str) -> list[str]:
        package, _, name = qualified_name.rpartition(".")
        with zipfile.ZipFile(self._file) as archive:
            record = next(n for n in archive.namelist() if n.endswith(f"/code/{package.replace('.', '/')}.py"))
            text = archive.read(record).decode()
        body = re.search(rf"^class {re.escape(name)}\(\w+\):\n((?:  .*\n)+)", text, re.MULTILINE)
        return [line.removeprefix("  ") for line in body[1].splitlines()] if body else []
