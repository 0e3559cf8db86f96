"""The part that all delivered scripts share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from unjit.converter.targets.running.arrays import save_arrays
from unjit.converter.targets.running.blanks import (
    ALARMS,
    CONDITIONS,
    COUNTS,
    FORMULAS,
    INPUTS,
    OUTPUTS,
    SETTINGS,
    start,
)
from unjit.converter.targets.running.shapes import Sizes, free_sizes


def load(threads: int = 1, **options: bool) -> Callable[..., list[np.ndarray]]:
    """Return the model as a function from arrays to a list of arrays, with the shapes and dtypes of the ports."""
    run = start(Path(__file__).parent, INPUTS, OUTPUTS + COUNTS + ALARMS, threads, **SETTINGS | options)

    def model(*arrays: np.ndarray) -> list[np.ndarray]:
        if len(arrays) != len(INPUTS):
            raise ValueError(f"the model takes {len(INPUTS)} inputs, not {len(arrays)}")
        sizes = free_sizes(list(map(np.shape, arrays)), INPUTS, CONDITIONS, FORMULAS)
        results = run([to_runtime(np.asarray(array), port, sizes) for array, port in zip(arrays, INPUTS, strict=True)])
        for port in ALARMS:
            for is_raised, meaning in zip(results.pop().flat, port["alarms"], strict=True):
                if is_raised:
                    raise ValueError(f"the model cannot compute these inputs, since {meaning}")
        counts = results.pop().ravel().tolist() if COUNTS else []
        return [from_runtime(result, port, sizes, counts) for result, port in zip(results, OUTPUTS, strict=True)]

    return model


def to_runtime(array: np.ndarray, port: dict[str, Any], sizes: Sizes) -> np.ndarray:
    if "range" in port and not ((array >= port["range"][0]) & (array <= port["range"][1])).all():
        raise ValueError(f"{port['name']} must be from {port['range'][0]} to {port['range'][1]}")
    own = np.asarray(array, port["dtype"])
    if own.dtype.kind != "f" and own is not array and not np.array_equal(own, array):
        raise ValueError(f"{port['name']} has values that {own.dtype} cannot hold")
    if "values" in port and not np.isfinite(own).all():
        is_allowed = {"finite": np.isfinite(own), "finite or -inf": own < np.inf, "free of NaN": ~np.isnan(own)}
        if not is_allowed[port["values"]].all():
            raise ValueError(f"{port['name']} must be {port['values']}")
    own = own.transpose(port["runtime_axes"]) if "runtime_axes" in port else own
    shape = list(map(sizes.value, port.get("runtime_shape", own.shape)))
    return np.asarray(own, port.get("runtime_dtype"), order="C").reshape(shape)


def from_runtime(array: np.ndarray, port: dict[str, Any], sizes: Sizes, counts: list[float]) -> np.ndarray:
    if "runtime_shape" in port and list(array.shape) == list(map(sizes.value, port["runtime_shape"])):
        array = array.reshape(list(map(sizes.value, port["shape"])))
    for axis, place in port.get("counted", []):
        array = array.take(range(int(counts[place])), axis)
    return array.astype(port["dtype"]) if "runtime_dtype" in port else array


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
