"""How large a file or an input may be. Past these, unjit refuses instead of running out of memory or stack."""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.wording import in_units

RECORDS = 1_000_000  # files in an archive
TEXT_BYTES = 256_000_000  # of code and pickles, unpacked
NESTING = 200  # of modules, containers, blocks or brackets
OPS = 1_000_000
RANK = 64  # torch's own limit
INPUT_COPIES = 8  # that verification holds at once: three calls, and working copies of one
_FRAMES_PER_LEVEL = 25


@contextmanager
def without_collector() -> Iterator[None]:
    """Collecting cycles is a fifth of a large conversion. Code that lets go of weights does it by hand."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@contextmanager
def working_conditions() -> Iterator[None]:
    """Stack enough for the deepest nesting allowed, and none of torch's warnings that TorchScript is deprecated."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, NESTING * _FRAMES_PER_LEVEL))
    try:
        with without_collector(), warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError as error:
        raise UnsupportedError("the model is too large: unjit ran out of memory") from error
    finally:
        sys.setrecursionlimit(before)


def require_memory(size: int, what: str, copies: int = 1) -> None:
    available = psutil.virtual_memory().available
    if size * copies > available:
        need = in_units(min(size, 10**21)) + (f", {copies} times over," if copies > 1 else ",")
        raise InputError(f"{what} is too large: it takes {need} and {in_units(available)} of memory is available")
