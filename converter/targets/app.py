"""What an app's developer gets beside a target: the first example as raw files, and C++ that calls the model on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unjit.converter.targets.calls import Sample
from unjit.converter.targets.results import Port, TargetResult
from unjit.converter.targets.running.shapes import free_sizes

_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}
_TEXT = """\
// Loads the model, calls it on the example, and prints how far each output is from what the source gave.
// Run it in this folder. {script} lists the conditions that the inputs must meet.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

{includes}

template <class T> std::vector<T> load(const char* path, size_t count) {{
    std::vector<T> values(count + 16);  // a runtime may read a little beyond the end
    if (!std::ifstream(path, std::ios::binary).read((char*)values.data(), count * sizeof(T))) {{
        fprintf(stderr, "cannot read %s\\n", path);
        exit(1);
    }}
    return values;
}}

template <class T> void compare(const char* path, const T* got, size_t count) {{
    double most = 0, largest = 0;
    auto wanted = load<T>(path, count);
    for (size_t i = 0; i < count; i++) {{
        double distance = got[i] == wanted[i] ? 0 : std::fabs((double)got[i] - (double)wanted[i]);
        if (std::isnan(distance) || distance > most) most = distance;
        largest = std::fmax(largest, std::fabs((double)wanted[i]));
    }}
    printf("%s: off by at most %g where the values reach %g\\n", path, most, largest);
}}

int main() {{
{body}
}}
"""


class Raw(NamedTuple):
    """A tensor as the runtime has it, and the file with its elements."""

    name: str  # as a C++ string literal
    shape: list[int]
    dtype: str
    file: str
    length: int  # the number of elements in the file
    is_image: bool
    is_free: bool  # in any of its sizes

    @property
    def type(self) -> str:
        return _TYPES.get(self.dtype, f"{self.dtype}_t")

    @property
    def sizes(self) -> str:
        return ", ".join(map(str, self.shape))

    def loading(self, variable: str) -> str:
        return f'auto {variable} = load<{self.type}>("{self.file}", {self.length});'

    def comparing(self, pointer: str) -> str:
        return f'compare("{self.file}", {pointer}, {self.length});'


class Lines(NamedTuple):
    headers: Sequence[str]
    body: Callable[[Sequence[Raw], Sequence[Raw]], Iterable[str]]  # from the inputs and the outputs


def write_app(folder: Path, result: TargetResult, sample: Sample, lines: Lines) -> None:
    stem, shapes = result.name.replace("-", "_"), [x.shape for x in sample.inputs]
    sizes = free_sizes(shapes, list(map(vars, result.inputs)), [], result.formulas)

    def saved(port: Port, array: np.ndarray, file: str) -> Raw:
        is_image = port.runtime_axes is not None and math.prod(array.shape[:-3]) == 1  # for ncnn's `from_pixels`
        array = array.transpose(port.runtime_axes) if port.runtime_axes and not is_image else array
        array = array if is_image else array.astype(port.runtime_dtype or port.dtype)
        array.tofile(folder / file)
        shape = list(map(sizes.value, port.runtime_shape)) if port.runtime_shape and not is_image else list(array.shape)
        in_a_row = all(math.prod(array.shape[:axis]) == 1 for axis, _ in port.counted or ())
        return Raw(
            _literal(port.name), shape, array.dtype.name, file, array.size * in_a_row, is_image, bool(port.example)
        )

    inputs, outputs = (
        [
            saved(port, x.numpy(), f"{stem}_{side}{at}.raw")
            for at, (port, x) in enumerate(zip(ports, tensors, strict=True))
        ]
        for side, ports, tensors in (
            ("input", result.inputs, sample.inputs),
            ("output", result.outputs, sample.outputs),
        )
    )
    body = [*(raw.loading(f"input{at}") for at, raw in enumerate(inputs)), "", *lines.body(inputs, outputs)]
    includes = "\n".join(f"#include <{header}>" for header in lines.headers)
    text = _TEXT.format(
        script=f"run_{stem}.py", includes=includes, body="\n".join(line and f"    {line}" for line in body)
    )
    (folder / f"run_{stem}.cpp").write_bytes(text.encode())


def _literal(text: str) -> str:
    is_plain = ((chr(byte).isalnum() and byte < 128) or chr(byte) in "_./: -" for byte in text.encode())
    return (
        '"'
        + "".join(chr(byte) if plain else f"\\{byte:03o}" for byte, plain in zip(text.encode(), is_plain, strict=True))
        + '"'
    )
