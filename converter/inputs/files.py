"""Read real inputs from files, without unpickling anything beyond `weights_only`."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from unjit.converter import limits
from unjit.converter.errors import InputError, UnjitError
from unjit.converter.values import error_line

_SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".safetensors")


def read_array(path: Path) -> torch.Tensor:
    with _reading(path, "a NumPy array"):
        return _from_numpy(np.load(path, mmap_mode="r"))


def examples_in(folder: Path) -> list[Path]:
    """The folder's example files, sorted by name. Hidden files, which an operating system may add, are skipped."""
    paths = sorted(
        path for path in folder.glob("*") if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
    )
    if not paths:
        raise InputError(
            f"{folder} holds no {', '.join(_SUFFIXES)} file",
            "Save each call's arguments there as tensors, scaled as the model takes them.",
        )
    return paths


def read_example(path: Path) -> Any:
    """What the file holds: usually a tuple of arguments, or a dict of them by name."""
    with _reading(path, "a .pt, .npz or .safetensors file of arguments"):
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".npy":
            return read_array(path)
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                values = {name: _from_numpy(arrays[name]) for name in arrays}
            return tuple(values.values()) if all(name.startswith("arr_") for name in values) else values
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)


def _from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"cannot read {path}: it is not a file")
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        limits.require_memory(size, str(path), limits.INPUT_COPIES)
        yield
    except UnjitError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds something other than tensors, numbers, strings and plain containers",
            "Save the call as a plain tuple: torch.save((x, mask), 'call.pt')",
        ) from error
    except Exception as error:  # each of the three readers has its own ways to fail
        raise InputError(f"{path} is not {what}", error_line(error)[:200]) from error
