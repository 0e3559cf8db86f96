"""Run model.tflite in LiteRT.

The file takes and gives tensors in torch's order too, batch axis included, and turns images to NHWC inside. For
another size, resize the inputs and allocate the tensors again.

`load(gpu=True)` uses the GPU accelerator. That computes in float16, unless SETTINGS say that this model needs more,
or the CPU.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def start(
    folder: Path,
    inputs: list[Any],
    outputs: list[Any],
    threads: int,
    gpu: bool = False,
    enforce_f32: bool = False,
    cpu_only: bool = False,
) -> Callable[..., Any]:
    if gpu and any("example" in port for port in inputs):
        raise RuntimeError("LiteRT's GPU accelerator takes only a model whose sizes are fixed")
    if gpu and not cpu_only:
        return start_on_gpu(folder / "model.tflite", outputs, enforce_f32)
    interpreter = Interpreter(model_path=str(folder / "model.tflite"), num_threads=threads)
    shapes: list[tuple[int, ...]] = []  # that it has been allocated for
    input_indices = [details["index"] for details in interpreter.get_input_details()]
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        if shapes != [array.shape for array in arrays]:
            for index, array in zip(input_indices, arrays, strict=True):
                if array.ndim:  # on ARM, resizing a scalar crashes
                    interpreter.resize_tensor_input(index, array.shape, strict=True)
            interpreter.allocate_tensors()
            shapes[:] = [array.shape for array in arrays]
        for index, array in zip(input_indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [np.asarray(interpreter.get_tensor(index)) for index in output_indices]

    return run


def start_on_gpu(path: Path, outputs: list[Any], enforce_f32: bool) -> Callable[..., Any]:
    """What the accelerator lacks runs on the CPU."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, None, GpuOptions(enforce_f32=enforce_f32))
    model = CompiledModel.from_file(str(path), options=options)
    given, results = model.create_input_buffers(0), model.create_output_buffers(0)
    forms = [(port.get("runtime_shape", port["shape"]), port.get("runtime_dtype", port["dtype"])) for port in outputs]

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for buffer, array in zip(given, arrays, strict=True):
            buffer.write(array)
        model.run_by_index(0, given, results)
        return [
            buffer.read(int(np.prod(shape)), np.dtype(dtype)).reshape(shape)
            for buffer, (shape, dtype) in zip(results, forms, strict=True)
        ]

    return run
