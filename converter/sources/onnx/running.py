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
from unjit.converter.sources.onnx.rewriting import STAGES, fix_noise, make_precise, show_inner_values
from unjit.converter.sources.onnx.structure import external_tensors, locate_data, nodes_of
from unjit.converter.values import (
    describe,
    dtype_name,
    kind_of,
    tensors,
)

_STEERED = (torch.float64, torch.float32, torch.float16, torch.uint8, torch.int8, torch.uint16, torch.int16)


class OnnxModel(nn.Module):
    """An ONNX file that takes and gives torch's tensors.

    onnxruntime runs it, with its own rewrites switched off. Where that lacks the opset, a kernel or a way to
    take the types, ONNX's reference evaluator does.
    """

    def __init__(self, path: Path, stage: str = "") -> None:
        """With one of the `STAGES`, each call also stores intermediate values in `self.inner`."""
        super().__init__()
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which onnxruntime reads as it starts
        import onnx
        import onnxruntime

        model = onnx.load(path, format="protobuf", load_external_data=False)
        graph, folder = model.graph, str(locate_data(model, path))
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = {info.name: copy.deepcopy(info.type) for info in graph.input if info.name not in stored}
        self.numpy_type = onnx.helper.tensor_dtype_to_np_dtype
        elements = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)} - {0}
        self.count, self.draws, self.inner = len(graph.output), fix_noise(model), list[Tensor]()
        self.has_steps = any(node.op_type == "DynamicQuantizeLSTM" for node in graph.node)
        self.rounds = stage == STAGES[0] or any(re.match("Q[A-Z]|.*Quantize", node.op_type) for node in graph.node)
        is_changed = make_precise(model) or self.draws or stage or external_tensors(model)
        if stage:
            show_inner_values(model, stage)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # its errors arrive as exceptions
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        options.intra_op_num_threads = int(self.has_steps)  # each of its threads would quantize its own rows
        self.executor, refusal = "onnxruntime", None
        try:
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString() if is_changed else path,
                options,
                ["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:  # it has no one class for its refusals
            refusal = error
        if refusal and any(node.domain == "com.microsoft" for node in nodes_of(model)):
            raise refusal
        if refusal or any(self.numpy_type(element).isbuiltin != 1 for element in elements):
            from onnx.reference import ReferenceEvaluator

            onnx.load_external_data_for_model(model, folder)
            self.executor, self.session = "onnx.reference", ReferenceEvaluator(model)

    def forward(self, *args: Any) -> Any:
        named = zip(self.inputs.items(), args, strict=True)
        results = self.session.run(None, {name: self._to_numpy(arg, type, name) for (name, type), arg in named})
        results = list(map(self._from_numpy, results))
        self.inner = [x for x in tensors(results[self.count :]) if x.numel() and x.dtype in _STEERED]
        if self.has_steps:  # a dynamically quantized LSTM rounds its state at each step
            self.inner += [state for x in self.inner if x.dim() == 4 and x.size(1) < 3 for state in x.flatten(0, 1)]
        return results[0] if self.count == 1 else tuple(results[: self.count])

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
        """The torch dtype for a numpy dtype. A type of less than a byte is held in a one-byte type."""
        return getattr(torch, re.sub(r"int[24]$", "int8", dtype.name).replace("float4_e2m1fn", "float8_e4m3fn"))

    def loaded(self) -> Loaded:
        return Loaded(
            self,
            attributes=lambda _: iter(()),
            has_views=False,
            noise="fixed" * self.draws,
            inner=lambda: self.inner,
            rounds=self.rounds,
        )
