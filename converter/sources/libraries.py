"""Load the libraries that define a file's custom ops."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Sequence

import torch

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.sources.loaded import load_library
from unjit.converter.values import error_line
from unjit.passes.ir.schemas import overloads_of

# The only modules that a file can get imported, by the namespace of their ops.
_WELL_KNOWN = {"torchvision": "torchvision", "image": "torchvision", "torchaudio": "torchaudio"}


def load_libraries(ops: Collection[str], asked: Sequence[str]) -> list[str]:
    """Make the ops known to torch, or name those that stay missing. Returns all the libraries that it took."""
    custom = [op.split("::") for op in ops if not op.startswith(("aten::", "prim::"))]
    wanted = sorted({_WELL_KNOWN[namespace] for namespace, _ in custom if namespace in _WELL_KNOWN})
    libraries = list(dict.fromkeys([*asked, *filter(importlib.util.find_spec, wanted)]))
    for library in libraries:
        try:
            load_library(library)
        except Exception as error:
            raise InputError(f"cannot load the library {library}: {error_line(error)}") from error
    if gone := [op for op in ops if op.startswith(("aten::", "prim::")) and not overloads_of(op)]:
        raise UnsupportedError(
            f"the model uses an op that torch {torch.__version__} does not have: {', '.join(gone)}",
            "Use the version of torch that saved the file, or name the op's library with --load LIBRARY.",
        )
    missing = [(space, name) for space, name in custom if not overloads_of(f"{space}::{name}")]
    if missing:
        advice = {
            f"Install its library: pip install {_WELL_KNOWN[space]}"
            if space in _WELL_KNOWN and _WELL_KNOWN[space] not in libraries
            else "Name the Python module or the shared library that defines it with --load LIBRARY."
            for space, _ in missing
        }
        names = ", ".join(f"{space}::{name}" for space, name in missing)
        raise UnsupportedError(f"the model uses a custom op that is not loaded: {names}", *sorted(advice))
    return libraries
