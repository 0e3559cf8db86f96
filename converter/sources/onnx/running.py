"""Load and run an ONNX file. ONNX's packages are imported only then, since check.py may not need them."""

from __future__ import annotations

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unjit.converter.sources.loaded import Loaded
from unjit.converter.values import (
    describe,
    dtype_name,
    kind_of,
)


class OnnxModel(nn.Module):
    """An ONNX file that takes and gives torch's tensors.

    onnxruntime runs it, with its own rewrites switched off. Where that lacks the opset, a kernel or a way to
    take the types, ONNX's reference evaluator does.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which onnxruntime reads as it starts
        import onnx
        import onnxruntime

        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = {info.name: copy.deepcopy(info.type) for info in graph.input if info.name not in stored}
        self.numpy_type = onnx.helper.tensor_dtype_to_np_dtype
        elements = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)} - {0}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # its errors arrive as exceptions
        self.executor = "onnxruntime"
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception:  # it has no one class for its refusals
            self.session = None
        if self.session is None or any(self.numpy_type(element).isbuiltin != 1 for element in elements):
            from onnx.reference import ReferenceEvaluator

            self.executor, self.session = "onnx.reference", ReferenceEvaluator(onnx.load(path, format="protobuf"))

    def forward(self, *args: Any) -> Any:
        named = zip(self.inputs.items(), args, strict=True)
        results = self.session.run(None, {name: self._to_numpy(arg, type, name) for (name, type), arg in named})
        return self._from_numpy(results[0]) if len(results) == 1 else tuple(map(self._from_numpy, results))

    def _to_numpy(self, value: Any, type: Any, name: str) -> Any:
        if type.HasField("optional_type"):
            return None if value is None else self._to_numpy(value, type.optional_type.elem_type, name)
        if type.HasField("sequence_type"):
            return [self._to_numpy(item, type.sequence_type.elem_type, name) for item in value]
        wanted = self.numpy_type(type.tensor_type.elem_type)
        dtype = self._torch_type(wanted)
        if not isinstance(value, Tensor) or value.dtype != dtype:
            raise TypeError(f"{name} is {kind_of(value)}, and the model takes a {dtype_name(dtype)} tensor")
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in type.tensor_type.shape.dim]
        fits = len(sizes) == value.dim() and all(s < 0 or s == own for s, own in zip(sizes, value.shape, strict=True))
        if type.tensor_type.HasField("shape") and not fits:
            shape = "x".join("?" if size < 0 else str(size) for size in sizes) or "scalar"
            raise ValueError(f"{name} is {describe(value)}, and the model takes {shape}")
        return (value if wanted.isbuiltin == 1 else value.float()).numpy().astype(wanted, order="C")

    def _from_numpy(self, value: Any) -> Any:
        if value is None or isinstance(value, list):
            return value and list(map(self._from_numpy, value))
        array = value.__array__()
        return torch.from_numpy(array.copy() if array.dtype.isbuiltin == 1 else array.astype("float32")).to(
            self._torch_type(array.dtype)
        )

    @staticmethod
    def _torch_type(dtype: Any) -> torch.dtype:
        """Numbers of less than a byte take one each."""
        return getattr(torch, re.sub(r"int[24]$", "int8", dtype.name).replace("float4_e2m1fn", "float8_e4m3fn"))

    def loaded(self) -> Loaded:
        return Loaded(self, has_views=False)
