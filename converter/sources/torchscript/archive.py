"""What a TorchScript archive holds: the text of its code, its pickles, and hints at its age."""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from unjit.converter import limits
from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.sources.torchscript.reading.pickles import DepthError, Made, PickleError, unpickled
from unjit.converter.sources.zipped import Zipped

_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_OP = re.compile(r"(?<![\w.])(?:torch|ops\.(\w+))\.(\w+)\(")
_NEWEST = 10  # version of the format


def op_named(namespace: str | None, name: str) -> str:
    """`torch.name` has no namespace. All runs on the CPU, and early files have another name for `size`."""
    op = f"{namespace or 'aten'}::{name}"
    return {"aten::cuda": "aten::cpu", "prim::shape": "aten::size"}.get(op, op)


class Archive(Zipped):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # By the qualified name of its Python module, and with a character for each byte.
        self.code = {
            name[len("code/") : -len(".py")].replace("/", "."): self.read(name).decode("latin-1")
            for name in self.records
            if name.startswith("code/") and name.endswith(".py")
        }
        bare = _STRING.sub('""', "\n".join(self.code.values()))
        self.ops = Counter(op_named(*found) for found in _OP.findall(bare))  # each as often as it stands there
        self._check_structure(bare)
        self.version = self._version()
        self.root: Made = self.unpickle("data.pkl")
        if not isinstance(self.root, Made):
            raise InputError(f"{path} is damaged: its data.pkl holds no module")

    def unpickle(self, name: str) -> Any:
        try:
            return unpickled(self.read(name))
        except PickleError as error:
            raise InputError(f"{self.path} is damaged: its {name} is malformed ({error})") from error
        except DepthError as error:
            raise UnsupportedError(
                f"{self.path} nests modules or containers beyond the limit of {limits.NESTING}"
            ) from error

    @property
    def is_lite(self) -> bool:
        return "bytecode.pkl" in self.records

    # An archive does not say which torch saved it, but two changes of its format tell roughly.
    @property
    def is_before_2_1(self) -> bool:
        return "byteorder" not in self.records

    @cached_property
    def is_before_1_12(self) -> bool:
        debug = [name for name in self.records if name.endswith(".py.debug_pkl") and self.is_before_2_1]
        return bool(debug) and not any(b"FORMAT_WITH_STRING_TABLE" in self.read(name) for name in debug)

    def _version(self) -> int:
        text = self.read(".data/version" if ".data/version" in self.records else "version").strip()
        if not (text.isdigit() and len(text) < 9):
            raise InputError(f"{self.path} is damaged: its version is {text[:20]!r}")
        if int(text) > _NEWEST:
            raise UnsupportedError(
                f"{self.path} has version {int(text)} of the format, and unjit reads up to {_NEWEST}"
            )
        if not self.is_before_2_1 and self.read("byteorder") != b"little":
            raise UnsupportedError(f"{self.path} was not saved on a little-endian machine")
        return int(text)

    def _check_structure(self, code: str) -> None:
        if (ops := self.ops.total()) > limits.OPS:
            raise UnsupportedError(f"{self.path} has {ops:,} ops, and the limit is {limits.OPS:,}")
        brackets = accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", code))
        depths = {
            "blocks": max(map(len, re.findall(r"(?m)^ +", code)), default=0) // 2,
            "brackets": max(brackets, default=0),
        }
        for what, depth in depths.items():
            if depth > limits.NESTING:
                raise UnsupportedError(f"{self.path} nests {what} {depth:,} deep, and the limit is {limits.NESTING}")
