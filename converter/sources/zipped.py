"""A zip archive as torch writes it. It is whole and within the limits before anything in it is read."""

from __future__ import annotations

import re
import shutil
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from unjit.converter import limits
from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.wording import in_units

_CHUNK = 1 << 20
_TEXT = re.compile(r"code/.*|[^/]*\.pkl|.*\.json|(\.data/)?version|byteorder")


class Zipped:
    """`file` stands for the content of `path`, if that is in memory."""

    def __init__(self, path: Path, file: BinaryIO | None = None) -> None:
        self.path, self.file = path, file
        with self.opened() as zipped:
            # Each name is without the archive's root folder, which the earliest exported programs lack.
            entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
            is_flat = any("/" not in entry.filename for entry in entries if entry.filename.endswith(".json"))
            self.records = {entry.filename if is_flat else entry.filename.partition("/")[2]: entry for entry in entries}
            self._check_sizes()
            large = [entry for entry in entries if entry.file_size > _CHUNK]
            with ThreadPoolExecutor() as threads:
                checks = threads.map(partial(self._checked, zipped, keeps=False), large)
                self._texts = {
                    name: self._checked(zipped, entry, keeps=keeps)
                    for name, entry in self.records.items()
                    if (keeps := bool(_TEXT.fullmatch(name))) or entry.file_size <= _CHUNK
                }
                list(checks)

    def opened(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self.file or self.path)

    def read(self, name: str) -> bytes:
        if name not in self.records:
            raise InputError(f"{self.path} is damaged: its record {name} is missing", "Download or copy it again.")
        if _TEXT.fullmatch(name):
            return self._texts[name]
        with self.opened() as zipped:
            return zipped.read(self.records[name])

    def place_of(self, name: str, content: bytes | memoryview) -> int | None:
        """Where a record's bytes start in the archive's `content`, unless they are compressed."""
        entry = self.records.get(name)
        if entry is None or entry.compress_type != zipfile.ZIP_STORED:
            return None
        return entry.header_offset + 30 + sum(struct.unpack_from("<HH", content, entry.header_offset + 26))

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
        with self.opened() as zipped:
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

    def _check_sizes(self) -> None:
        path, count = self.path, len(self.records)
        if count > limits.RECORDS:
            raise UnsupportedError(f"{path} holds {count:,} records, and the limit is {limits.RECORDS:,}")
        limits.require_memory(sum(entry.file_size for entry in self.records.values()), f"unpacked, {path}")
        text = sum(entry.file_size for name, entry in self.records.items() if _TEXT.fullmatch(name))
        if text > (most := limits.TEXT_BYTES):
            raise UnsupportedError(
                f"{path} unpacks to {in_units(text)} of code and pickles, and the limit is {in_units(most)}"
            )

    def _checked(self, zipped: zipfile.ZipFile, entry: zipfile.ZipInfo, *, keeps: bool) -> bytes:
        """torch itself never checks a CRC, and would run a file with a flipped bit in its weights."""
        if entry.CRC == 0 and entry.compress_type == zipfile.ZIP_STORED:  # saved with torch's CRCs switched off
            entry.CRC = None  # type: ignore[assignment]
        try:
            with zipped.open(entry) as record:
                while not keeps and record.read(_CHUNK):
                    pass
                return record.read()
        except Exception as error:  # zipfile has no one class for what a damaged archive makes it raise
            raise InputError(f"{self.path} is damaged: {error}", "Download or copy it again.") from error


def _harmless(name: str) -> PurePosixPath:
    parts = [re.sub(r'[\x00-\x1f\x7f<>:"|?*]', "_", part)[:60].rstrip(". ") for part in re.split(r"[/\\]", name)]
    return PurePosixPath(*[part for part in parts if part][-8:] or ["unnamed"])
