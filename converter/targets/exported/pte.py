"""model.pte, for ExecuTorch with its XNNPACK delegate."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from unjit.converter.sources.exported.following import quietly
from unjit.converter.targets.app import Lines, Raw
from unjit.converter.targets.exported.program import export_job
from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job, varying
from unjit.converter.targets.running.runtime import ChildRuntime
from unjit.passes.small.graph import Obstacle, Origin, Refusal

_HERE = Path(__file__).parent
_RUNTIME = ChildRuntime("executorch", "executorch", _HERE / "start_executorch.py", "run_executorch.py")
_SCALAR_TYPES = {
    "float32": "Float", "float64": "Double", "float16": "Half", "int64": "Long", "int32": "Int", "int16": "Short",
    "int8": "Char", "uint8": "Byte", "bool": "Bool",
}  # fmt: skip


def _largest(given: int) -> int:
    """ExecuTorch plans memory for the upper bound. A size below 8 is likely a batch, so its bound stays small."""
    return 2 * given if given < 8 else max(2 * given, 128)


def _write(job: Job, folder: Path) -> Written:
    """ExecuTorch's compiler runs in a process of its own, since importing it changes torch."""
    program, written = export_job(job, varying(job.given_samples), _largest)
    with tempfile.TemporaryDirectory() as scratch:
        with quietly(), Path(scratch, "model.pt2").open("wb") as file:
            torch.export.save(program, file)
        _RUNTIME.call(_HERE / "lower.py", scratch, folder.absolute() / "model.pte")
        if missing := json.loads(Path(scratch, "missing.json").read_bytes()):
            raise Refusal(*(Obstacle(Origin(op, module), "ExecuTorch has no kernel for it") for op, module in missing))
    if any(port.example for port in written.inputs):
        written.notes.append(
            "ExecuTorch plans memory ahead, so each free size has an upper bound, set from your examples"
        )
    return written


def _body(inputs: Sequence[Raw], outputs: Sequence[Raw]) -> Iterator[str]:
    yield "using namespace executorch::extension;"
    yield 'Module module("model.pte");'
    for at, raw in enumerate(inputs):
        kind = f"executorch::aten::ScalarType::{_SCALAR_TYPES.get(raw.dtype, 'Undefined')}"
        yield f"auto tensor{at} = from_blob(input{at}.data(), {{{raw.sizes}}}, {kind});"
    given = ", ".join(f"tensor{at}" for at in range(len(inputs)))
    yield f"auto outputs = module.forward(std::vector<executorch::runtime::EValue>{{{given}}});"
    yield "if (!outputs.ok()) return 1;"
    for at, raw in enumerate(outputs):
        yield raw.comparing(f"outputs->at({at}).toTensor().const_data_ptr<{raw.type}>()")


_HEADERS = ["executorch/extension/module/module.h", "executorch/extension/tensor/tensor.h"]
TARGET = Target(_write, _RUNTIME, Lines(_HEADERS, _body))
