"""Put an output folder in place, and never over anybody's work."""

from __future__ import annotations

import ctypes
import errno
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from unjit.converter.errors import InputError
from unjit.converter.output.report import NAME, entries, foreign_changes, untouched

_MARK = ".unjit-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ATTEMPTS = 20  # to take a place that other conversions are taking too


def default_folder(source: Path) -> Path:
    folder = Path(source.stem.strip(". ") or "model")
    return folder.with_name(f"{folder.name}_unjit") if folder.resolve() == source.resolve() else folder


class Destination:
    """Where a result is to go. `inputs` are files that must survive even `force`."""

    def __init__(self, path: Path, *, force: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.path = path
        self._real = Path(os.path.realpath(path))
        self._force = force
        self._inputs = list(inputs)

    def check(self) -> None:
        for precious in (*self._inputs, Path.cwd()):
            if any(place.is_relative_to(self._real) for place in (precious.resolve(), precious.absolute())):
                what = "the current folder" if precious == Path.cwd() else precious
                raise InputError(f"writing to {self.path} would replace {what}", "Choose another folder with -o.")
        if self._real.exists() and not self._real.is_dir():
            raise InputError(f"{self.path} is in the way: it is a file", "Choose another folder with -o.")
        if not self._force and (change := self._foreign_change()):
            raise InputError(
                f"{self.path} is in the way: {change}",
                "Choose another folder with -o.",
                "Or add --force, which overwrites model.py, its weights and the other files that unjit writes, "
                "and leaves all else.",
                *["To write targets from your edited model instead, use unjit export."] * ("model.py" in change),
            )

    def for_failure(self) -> Destination:
        """`DIR.failed`, or `DIR.failed-2` if somebody has been working in that."""
        names = (f"{self.path.name or self._real.name}.failed{f'-{n}' if n > 1 else ''}" for n in count(1))
        places = (Destination(self.path.parent / name, inputs=self._inputs) for name in names)
        return next(place for place in places if not place._foreign_change())

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A scratch folder on the same file system. Any failure to write inside becomes an `InputError`."""
        try:
            parent = next(parent for parent in self._real.parents if parent.exists())
            prefix = f"{_MARK}{socket.gethostname()}-"
            _sweep(parent, prefix)
            with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent) as scratch:
                yield Path(scratch)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror or error}", "Nothing was replaced.") from error

    def receive(self, staged: Path) -> None:
        """Move a folder here from within `staging`: in one step, unless others' files are here and must stay."""
        self._real.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(_ATTEMPTS):
            self.check()  # again: a conversion takes a while
            try:
                if not self._real.exists():
                    staged.rename(self._real)
                elif self._force and not _may_go(self._real, staged):
                    self._merge(staged)
                else:
                    _replace(self._real, staged)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
        raise OSError(errno.EBUSY, "other programs keep changing it")

    def _merge(self, staged: Path) -> None:
        """One file at a time, and the report last. What an earlier result left untouched is removed."""
        names = [*entries(staged), NAME]
        for name in names:
            parents = (self._real / parent for parent in Path(name).parents[:-1])
            blocked = [parent for parent in parents if os.path.lexists(parent) and not _is_folder(parent)]
            if blocked or _is_folder(self._real / name):
                obstacle = self.path / (blocked[0].relative_to(self._real) if blocked else name)
                raise InputError(f"{obstacle} is in the way of {name}", "Move it, or choose another folder with -o.")
        for name in untouched(self._real) - set(names):
            (self._real / name).unlink()
        for name in names:
            (self._real / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self._real / name)

    def _foreign_change(self) -> str | None:
        while True:
            before = self._identity()
            change = None if before is None else foreign_changes(self._real)
            if self._identity() == before:  # or else another conversion replaced it meanwhile
                return change

    def _identity(self) -> tuple[int, int] | None:
        try:
            status = self._real.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """For files that are then moved into the folder. Any failure to write becomes an `InputError`."""
    with Destination(folder / NAME).staging() as scratch:
        yield scratch


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _may_go(old: Path, new: Path) -> bool:
    """Whether each thing in the old folder is unjit's own, or a file that the new one has too."""
    rest = entries(old).keys() - untouched(old)
    return not _is_folder(old / NAME) and all((new / name).is_file() and not _is_folder(old / name) for name in rest)


def _replace(old: Path, new: Path) -> None:
    """In one step where the system can, and else in two, with the old folder kept where `_sweep` finds it."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=new.parent), old.name)
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if aside.exists() and not old.exists():
            aside.rename(old)


def _sweep(parent: Path, prefix: str) -> None:
    """Clear away the scratch folders of conversions that were killed."""
    for scratch in parent.glob(f"{glob.escape(prefix)}*"):
        pid = scratch.name.removeprefix(prefix).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            with suppress(OSError):  # another conversion is sweeping too
                for aside in scratch.glob("replaced-*/*"):
                    if not (parent / aside.name).exists():
                        aside.rename(parent / aside.name)
                shutil.rmtree(scratch)
