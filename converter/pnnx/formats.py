"""The pnnx graph, the ncnn files and the ONNX file. If one format fails, the others are still written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from unjit.converter.pnnx.inputs import GivenCalls, flattened
from unjit.converter.pnnx.ncnn_file import ncnn_script
from unjit.converter.pnnx.request import Request
from unjit.converter.progress import Progress
from unjit.converter.targets import ncnn, onnx
from unjit.converter.targets.exporting import export
from unjit.converter.targets.interface import Target
from unjit.converter.targets.order import Order
from unjit.converter.targets.pnnx.target import pnnx_target
from unjit.converter.targets.results import STATE_FILE, Precision, TargetResult
from unjit.converter.verify.observing import Recording

# Each target's files, by pnnx's keys for them.
FILES = {
    "pnnx": {"pnnxparam": "model.pnnx.param", "pnnxbin": "model.pnnx.bin"},
    "ncnn": {"ncnnparam": "model.ncnn.param", "ncnnbin": "model.ncnn.bin", "ncnnpy": "model_ncnn.py"},
    "onnx": {"pnnxonnx": "model.onnx"},
}


class Formats:
    """`folder` holds the verified model, and receives the files."""

    def __init__(
        self, request: Request, order: Order, calls: GivenCalls, folder: Path, recording: Recording, progress: Progress
    ) -> None:
        self._request, self._order, self._folder, self._progress = request, order, folder, progress
        self._specs = flattened(calls.specs)
        self._recording = recording

    def write(self) -> Iterator[tuple[TargetResult, dict[Path, Path]]]:
        """Each wanted target's result, with the staged file for each of its places."""
        paths = self._request.paths
        for name, make in (("pnnx", self._pnnx), ("ncnn", self._ncnn), ("onnx", self._onnx)):
            if places := {file: paths[key] for key, file in FILES[name].items() if key in paths}:
                result = make()
                # An ONNX file above 2 GB keeps its weights in a second file, and refers to that file by name.
                places |= {file: paths["pnnxonnx"].with_name(file) for file in result.files if file.endswith(".data")}
                yield result, {place: self._folder / file for file, place in places.items() if file in result.files}

    def _pnnx(self) -> TargetResult:
        return self._export("pnnx", pnnx_target(self._request.level or "fast", self._request.kept_modules))

    def _ncnn(self) -> TargetResult:
        result = self._export("ncnn", ncnn.TARGET, "fp16" if self._request.fp16 else "fp32")
        if result.status == "failed" and self._request.fp16 and (result := self._export("ncnn", ncnn.TARGET)):
            result.notes.append("float16 weights gave other results, so they are float32")
        paths = self._request.paths
        if result and FILES["ncnn"].keys() <= paths.keys():
            script = ncnn_script(paths["ncnnpy"], paths["ncnnparam"], paths["ncnnbin"], self._specs, result)
            result.files.append(FILES["ncnn"]["ncnnpy"])
            (self._folder / result.files[-1]).write_bytes(script.encode())
        return result

    def _onnx(self) -> TargetResult:
        return self._export("onnx", onnx.TARGET)

    def _export(self, name: str, target: Target, precision: Precision = "fp32") -> TargetResult:
        def attempt(verify: bool) -> TargetResult:
            order = replace(self._order, precision=precision)
            return export(self._folder, self._recording, order, {name: target}, verify=verify, progress=self._progress)[
                0
            ]

        result = attempt(verify=True)
        if result.status == "not installed":
            missing, result = result.problems, attempt(verify=False)
            result.notes += [f"not verified, since {'. '.join(missing)}"] * bool(result)
        if STATE_FILE in result.files:
            problems = [
                "the model keeps state between calls",
                f"Use unjit convert --to {name}, which makes the state extra inputs and outputs.",
            ]
            return TargetResult(name, "unsupported", precision, problems)
        return result
