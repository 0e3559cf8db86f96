"""`model_ncnn.py`: the inputs of `model_pnnx.py`, run through the ncnn files."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.pnnx.inputs import drawing_lines
from unjit.converter.pnnx.python_file import formatted
from unjit.converter.targets.results import Port, TargetResult

Shape = list[int | str]

_TEXT = '''\
"""Run the ncnn model on seeded random inputs."""

from pathlib import Path

import ncnn
import numpy as np
import torch

HERE = Path(__file__).resolve().parent


def check(status: int, step: str) -> None:
    if status != 0:
        raise RuntimeError(f"ncnn could not {{step}} (status {{status}})")


def feed(extractor: ncnn.Extractor, name: str, tensor: torch.Tensor) -> None:
    array = tensor.contiguous().numpy()  # a Mat only borrows its array, so keep the array alive
    check(extractor.input(name, ncnn.Mat(array).clone()), f"take {{name}}")


def fetch(extractor: ncnn.Extractor, name: str) -> torch.Tensor:
    status, mat = extractor.extract(name)
    check(status, f"compute {{name}}")
    return torch.from_numpy(np.array(mat))


def test_inference():
{drawing}

    with ncnn.Net() as net:
        check(net.load_param(str(HERE / {param!r})), "load the graph")
        check(net.load_model(str(HERE / {weights!r})), "load the weights")
        with net.create_extractor() as extractor:
{steps}
    return {results}


if __name__ == "__main__":
    print(test_inference())
'''


def ncnn_script(place: Path, param: Path, weights: Path, specs: Sequence[TensorSpec], result: TargetResult) -> str:
    """The script for `place`, which finds the two files from there."""
    steps = [*map(_feeding, result.inputs), *map(_fetching, result.outputs)]
    if alarm := result.alarm:
        message = f"ncnn cannot compute these inputs, for one of these reasons: {'; '.join(alarm.alarms or [])}"
        steps += [f"if fetch(extractor, {alarm.name!r}).any():", f"    raise ValueError({message!r})"]
    if counts := result.counts:
        steps.append(f"counts = fetch(extractor, {counts.name!r}).flatten().long().tolist()")
        cuts = ((port.name, *pair) for port in result.outputs for pair in port.counted or ())
        steps += [f"{name} = {name}.narrow({axis}, 0, counts[{place}])" for name, axis, place in cuts]
    return formatted(
        _TEXT.format(
            drawing=textwrap.indent("\n".join(drawing_lines(specs)), " " * 4),
            param=os.path.relpath(param.resolve(), place.resolve().parent),
            weights=os.path.relpath(weights.resolve(), place.resolve().parent),
            steps=textwrap.indent("\n".join(steps), " " * 12),
            results=", ".join(port.name for port in result.outputs),
        )
    )


def _feeding(port: Port) -> str:
    cast = f".to(torch.{port.runtime_dtype})" * bool(port.runtime_dtype)
    return f"feed(extractor, {port.name!r}, {port.name}{_reshaping(port.shape, port.runtime_shape)}{cast})"


def _fetching(port: Port) -> str:
    cast = f".to(torch.{port.dtype})" * bool(port.runtime_dtype)
    return (
        f"{port.name} = fetch(extractor, {port.name!r}){_reshaping(port.runtime_shape, port.shape, port.example)}{cast}"
    )


def _reshaping(old: Shape | None, new: Shape | None, example: list[int] | None = None) -> str:
    """Between a tensor and its Mat, which lacks a batch of 1, and has at most four axes."""
    if old is None or new is None:
        return ""
    if all(isinstance(size, int) for size in new):
        return f".reshape({new})"
    if old[1:] == new or new[1:] == old:
        return ".squeeze(0)" if len(new) < len(old) else ".unsqueeze(0)"
    return f".reshape({example})" if example else f".flatten(0, {len(old) - len(new)})"
