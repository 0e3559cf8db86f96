"""Look inside a TorchScript archive, and make sure that it is whole and within the limits, before torch loads it."""

from __future__ import annotations

import pickletools
import re
import shutil
import zipfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path, PurePosixPath

from unjit.converter import limits
from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.wording import in_units

_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Archive:
    path: Path
    records: dict[str, str]  # each name without the archive's root folder, and the full name
    code: dict[str, str]  # the TorchScript source, by the qualified name of its Python module

    @classmethod
    def open(cls, path: Path) -> Archive:
        with zipfile.ZipFile(path) as zipped:
            entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
            _check_sizes(path, entries)
            for entry in entries:
                _check_crc(path, zipped, entry)
            records = {entry.filename.partition("/")[2]: entry.filename for entry in entries}
            code = {
                name[len("code/") : -len(".py")].replace("/", "."): zipped.read(full).decode(errors="replace")
                for name, full in records.items()
                if name.startswith("code/") and name.endswith(".py")
            }
            archive = cls(path, records, code)
            archive._check_structure(zipped.read(records["data.pkl"]))
        return archive

    def read(self, name: str) -> bytes:
        with zipfile.ZipFile(self.path) as zipped:
            return zipped.read(self.records[name])

    @property
    def is_lite(self) -> bool:
        return "bytecode.pkl" in self.records

    @property
    def runs_code_when_loaded(self) -> bool:
        return any("__setstate__" in text for text in self.code.values())

    def root_methods(self) -> list[str]:
        """The public methods' signatures as the text has them, for a file that is not to be loaded."""
        root = next((name for op, name, _ in pickletools.genops(self.read("data.pkl")) if op.name == "GLOBAL"), "")
        package, _, name = str(root).partition(" ")
        body = re.search(rf"(?m)^class {re.escape(name)}\(Module\):\n((?: .*\n)*)", self.code.get(package, ""))
        found = re.findall(r"(?ms)^  def ([^_]\w*)\([^,)]*,?\s*(.*?):$", body[1] if body else "")
        return [f"{method}({' '.join(rest.split())}" for method, rest in found]

    def ops(self) -> Counter[str]:
        """The ops that the code names, each as often as it stands there."""
        found = re.findall(r"(?<![\w.])(?:torch|ops\.(\w+))\.(\w+)\(", self._bare_code())
        return Counter(f"{namespace or 'aten'}::{name}" for namespace, name in found)

    def _bare_code(self) -> str:
        return _STRING.sub('""', "\n".join(self.code.values()))

    @property
    def extra_files(self) -> list[str]:
        return [name.removeprefix("extra/") for name in self.records if name.startswith("extra/")]

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        """Unpack them, under names that stay inside the folder. Returns the names that had to change."""
        if not self.extra_files:
            return {}
        written: dict[str, PurePosixPath] = {}
        files: set[str] = set()  # case-folded, as some file systems are
        folders: set[str] = set()
        with zipfile.ZipFile(self.path) as zipped:
            for number, name in enumerate(self.extra_files, 1):
                place = _harmless(name)
                while {str(part).casefold() for part in (place, *place.parents)} & files or (
                    str(place).casefold() in folders
                ):
                    place = PurePosixPath(f"{number}_{place}")
                files.add(str(place).casefold())
                folders.update(str(parent).casefold() for parent in place.parents)
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                with zipped.open(self.records[f"extra/{name}"]) as record, (folder / place).open("xb") as file:
                    shutil.copyfileobj(record, file)
                written[name] = place
        return {name: str(place) for name, place in written.items() if str(place) != name}

    def _check_structure(self, pickled: bytes) -> None:
        code = self._bare_code()
        if (ops := self.ops().total()) > limits.OPS:
            raise UnsupportedError(f"{self.path} has {ops:,} ops, and the limit is {limits.OPS:,}")
        brackets = accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", code))
        try:
            marks = max(accumulate(_mark_step(opcode) for opcode, _, _ in pickletools.genops(pickled)))
        except ValueError as error:
            raise InputError(f"{self.path} is damaged: its data.pkl is malformed ({error})") from error
        depths = {
            "blocks": max(map(len, re.findall(r"(?m)^ +", code)), default=0) // 2,
            "brackets": max(brackets, default=0),
            "modules or containers": marks,
        }
        for what, depth in depths.items():
            if depth > limits.NESTING:
                raise UnsupportedError(f"{self.path} nests {what} {depth:,} deep, and the limit is {limits.NESTING}")


@cache
def _mark_step(opcode: pickletools.OpcodeInfo) -> int:
    return (opcode.name == "MARK") - (pickletools.markobject in opcode.stack_before)


def _check_sizes(path: Path, entries: list[zipfile.ZipInfo]) -> None:
    if len(entries) > limits.RECORDS:
        raise UnsupportedError(f"{path} holds {len(entries):,} records, and the limit is {limits.RECORDS:,}")
    limits.require_memory(sum(entry.file_size for entry in entries), f"unpacked, {path}")
    text = sum(entry.file_size for entry in entries if re.fullmatch(r"[^/]*/(code/.*|[^/]*\.pkl)", entry.filename))
    if text > limits.TEXT_BYTES:
        raise UnsupportedError(
            f"{path} unpacks to {in_units(text)} of code and pickles, and the limit is {in_units(limits.TEXT_BYTES)}"
        )


def _check_crc(path: Path, zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """torch itself never checks, and would run a file with a flipped bit in its weights."""
    if entry.CRC == 0 and entry.compress_type == zipfile.ZIP_STORED:  # saved with torch's CRCs switched off
        entry.CRC = None  # type: ignore[assignment]
    try:
        with zipped.open(entry) as record:
            while record.read(_CHUNK):
                pass
    except Exception as error:  # zipfile has no one class for what a damaged archive makes it raise
        raise InputError(f"{path} is damaged: {error}", "Download or copy it again.") from error


def _harmless(name: str) -> PurePosixPath:
    parts = [re.sub(r'[\x00-\x1f\x7f<>:"|?*]', "_", part)[:60].rstrip(". ") for part in re.split(r"[/\\]", name)]
    return PurePosixPath(*[part for part in parts if part][-8:] or ["unnamed"])
