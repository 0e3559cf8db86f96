"""A folder as it is now, perhaps edited or fine-tuned, in the role of a source."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import Example, GivenExample, given_examples, spec_of
from unjit.converter.output.report import Report, fingerprint
from unjit.converter.progress import Progress
from unjit.converter.sources.exported.live import LiveSource
from unjit.converter.sources.loaded import Loaded
from unjit.converter.targets.results import TargetResult
from unjit.converter.values import Call, describe, error_line, map_tensors
from unjit.converter.verify.judging import MODEL_MODULE, load_model
from unjit.converter.verify.observing import Recording
from unjit.converter.verify.reference import Reference
from unjit.passes.ir import Program

_MODEL_FILES = ("model.py", "weights.safetensors")


def read_reference(path: Path) -> Reference:
    try:
        return Reference.read(path)
    except Exception as error:  # torch.load has no one class for a damaged file
        raise InputError(f"cannot read {path}: {error_line(error)[:200]}") from error


def loaded_model(folder: Path) -> torch.nn.Module:
    if not (folder / "model.py").is_file():
        raise InputError(f"{folder} has no model.py")
    try:
        return load_model(folder)
    except Exception as error:  # it is its owner's to edit
        misfit = "load_state_dict" in repr(error) or "state_dict" in str(error)
        advice = (
            "Its layers must fit the weights. To add or resize a layer, first do so on the model that the unedited "
            "load() returns, and save that with unjit.save_weights. Then edit model.py."
        )
        raise InputError(f"{folder / 'model.py'} does not load", error_line(error)[:600], *[advice] * misfit) from error


class FolderSource(LiveSource):
    def __init__(self, folder: Path) -> None:
        self.report = Report(folder)
        super().__init__(loaded_model(folder), self.report.options.libraries)
        self._helpers: list[Path] = vars(sys.modules[MODEL_MODULE])["__helpers__"]
        self.path, self._first = folder, ()
        if self.report.ports[1] and self.report.parameters == [
            each.name for each in self.methods["forward"].parameters
        ]:
            self.port_names = self.report.ports[0], self.report.ports[1]
        path = folder / "reference.pt"
        self.reference = read_reference(path) if path.exists() else Reference([], False, [])
        self._recorded = [
            call for call, seen in self.reference.recording if call.method == "forward" and not seen.raised
        ]
        for call in self._recorded[:1]:
            self.recorded_inputs["forward"] = map_tensors(spec_of, call.args)

    def calls(self, inputs: Sequence[Any], examples: Sequence[GivenExample], progress: Progress) -> list[Example]:
        """Those that are given, or else a recorded one at each of the sizes that the conversion was given."""
        found = given_examples(self, inputs, examples, progress)
        if not found:
            firsts: dict[str, Call] = {}
            for call in self._recorded:
                firsts.setdefault(describe(call.args), call)
            found = [Example(call, "its recorded call") for call in firsts.values()][: self.report.sizes_given]
        if not found:
            raise InputError(f"{self.path} has no recorded call of forward", "Give one with --input or --example.")
        self._first = found[0].call.args
        return found

    def program(self) -> Program:
        """Only a pnnx graph needs it. The other targets follow the Python itself."""
        self.export([self._first])
        return super().program()

    def load(self, executor: str) -> Loaded:
        return Loaded(loaded_model(self.path))

    def in_recorded_order(self, recording: Recording) -> Recording:
        """A target lists the model's state in the recording's order, which the earlier targets depend on."""
        order = dict.fromkeys(path for _, seen in self.reference.recording for path in seen.state)
        for _, seen in recording:
            seen.state = {path: seen.state[path] for path in order | seen.state if path in seen.state}
        return recording

    def edition(self) -> str:
        """Tells one state of the model's files from another. It is empty while they are as they were converted."""
        now = [fingerprint(self.path / name) if (self.path / name).is_file() else {} for name in _MODEL_FILES]
        now += map(fingerprint, self._helpers)
        is_as_converted = now == [self.report.files.get(name, {}) for name in _MODEL_FILES]
        return "" if is_as_converted else "".join(each.get("crc32", "") for each in now)

    def notes_on_stale(self, targets: Sequence[TargetResult]) -> list[str]:
        edition = self.edition()
        return [
            f"the {target.name} target is older than the model. To renew it: "
            + shlex.join(["unjit", "export", str(self.path), "--to", target.name])
            for target in targets
            if target and target.edition != edition
        ]
