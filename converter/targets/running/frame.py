"""The part that all delivered scripts share. `script.py` fills in the ports and the runtime's `start`."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

INPUTS: list[dict[str, Any]] = []
OUTPUTS: list[dict[str, Any]] = []
ALARMS: list[dict[str, Any]] = []
SETTINGS: dict[str, bool] = {}


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    """Load the files, and return a function from the runtime's arrays to a list of them."""
    raise NotImplementedError


def load(threads: int = 1, **options: bool) -> Callable[..., list[np.ndarray]]:
    """Return the model as a function from arrays to a list of arrays, with the shapes and dtypes of the ports."""
    run = start(Path(__file__).parent, INPUTS, OUTPUTS + ALARMS, threads, **SETTINGS | options)

    def model(*arrays: np.ndarray) -> list[np.ndarray]:
        if len(arrays) != len(INPUTS):
            raise ValueError(f"the model takes {len(INPUTS)} inputs, not {len(arrays)}")
        results = run([to_runtime(np.asarray(array), port) for array, port in zip(arrays, INPUTS, strict=True)])
        for port in ALARMS:
            for is_raised, meaning in zip(results.pop().flat, port["alarms"], strict=True):
                if is_raised:
                    raise ValueError(f"the model cannot compute these inputs, since {meaning}")
        return [from_runtime(result, port) for result, port in zip(results, OUTPUTS, strict=True)]

    return model


def to_runtime(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    sizes = zip(port["shape"], array.shape, strict=False)
    if array.ndim != len(port["shape"]) or any(isinstance(size, int) and size != given for size, given in sizes):
        raise ValueError(f"{port['name']} must have the shape {port['shape']}, not {list(array.shape)}")
    if "range" in port and not ((array >= port["range"][0]) & (array <= port["range"][1])).all():
        raise ValueError(f"{port['name']} must be from {port['range'][0]} to {port['range'][1]}")
    own = np.asarray(array, port["dtype"])
    if own.dtype.kind != "f" and own is not array and not np.array_equal(own, array):
        raise ValueError(f"{port['name']} has values that {own.dtype} cannot hold")
    if "values" in port and not np.isfinite(own).all():
        is_allowed = {"finite": np.isfinite(own), "finite or -inf": own < np.inf, "free of NaN": ~np.isnan(own)}
        if not is_allowed[port["values"]].all():
            raise ValueError(f"{port['name']} must be {port['values']}")
    converted = np.asarray(own, port.get("runtime_dtype"), order="C")
    return converted.reshape(port.get("runtime_shape", array.shape[1:] if "batch_axis" in port else array.shape))


def from_runtime(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    if list(array.shape) == port.get("runtime_shape"):
        array = array.reshape(port["shape"])
    elif "batch_axis" in port:
        array = array[np.newaxis]
    return array.astype(port["dtype"]) if "runtime_dtype" in port else array


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write a .npz file. `np.savez` would take an array named `file` for its own argument."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="*", help="a .npy file for each input (default: all ones)")
    parser.add_argument("-o", "--output", help="save the outputs in this .npz file")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    try:
        given = [np.load(path) for path in args.inputs]
        ones = [np.full(p.get("example", p["shape"]), min([1, *p.get("range", [])[1:]]), p["dtype"]) for p in INPUTS]
        results: dict[str, Any] = dict(
            zip([port["name"] for port in OUTPUTS], load(args.threads)(*(given or ones)), strict=True)
        )
        if args.output:
            save_arrays(Path(args.output.removesuffix(".npz") + ".npz"), results)
    except (OSError, EOFError, ValueError, RuntimeError) as error:
        parser.error(str(error))
    for name, result in results.items():
        print(f"{name}: {result.dtype} {list(result.shape)}, starting {result.flat[:4]}")


if __name__ == "__main__":
    main()
