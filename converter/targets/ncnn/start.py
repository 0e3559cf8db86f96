"""Run model.ncnn.param and model.ncnn.bin in ncnn.

A Mat has no batch axis: `batch_axis` is the axis of size 1 that it lacks, and `runtime_shape` is its shape, with w
last. So a 1x3xHxW image is a Mat of w=W, h=H, c=3. Integer inputs are int32, and all else is float32.

An app needs to set no option, since the file says which layers must stay in float32. `load(gpu=True)` uses Vulkan.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ncnn
import numpy as np


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int, gpu: bool = False) -> Callable[..., Any]:
    if gpu and not ncnn.get_gpu_count():
        raise RuntimeError("ncnn finds no Vulkan device")
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, gpu
    if net.load_param(str(folder / "model.ncnn.param")) or net.load_model(str(folder / "model.ncnn.bin")):
        raise RuntimeError("ncnn cannot load the model")

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            for port, array in zip(inputs, arrays, strict=True):
                extractor.input(port["name"], ncnn.Mat(array).clone())  # a Mat only borrows the array
            results = [extractor.extract(port["name"]) for port in outputs]
            if any(status for status, _ in results):
                raise RuntimeError("ncnn cannot run the model")
            return [np.array(mat) for _, mat in results]

    return run
