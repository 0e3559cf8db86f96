"""What the rest of the converter needs of a model file, whatever its format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from unjit.converter.sources.identify import identify

if TYPE_CHECKING:
    from unjit.converter.sources.loaded import Loaded
    from unjit.passes.ir import Program


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as TorchScript annotates it: `Tensor`, `Optional[List[int]]`
    default: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" + (f" = {self.default}" if self.default else "")


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    result: str

    @property
    def required(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.default is None]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))}) -> {self.result}"


class Source(Protocol):
    path: Path
    kind: str
    methods: dict[str, Signature]  # the public ones, the main one first
    recorded_inputs: dict[str, tuple[Any, ...]]  # by method, with a `TensorSpec` for each tensor
    libraries: list[str]  # that were loaded for its custom ops
    shares_kernels: bool  # it runs torch's own kernels, so that bits can be compared
    # Where the format has them: the names of the main method's inputs and outputs, and the axes that it calls free.
    port_names: tuple[list[str], list[str]] | None
    free_axes: frozenset[tuple[int, int]] | None
    declared: list[tuple[int | str | None, ...]] | None  # their shapes, with a name or None for a free size
    left_out: dict[str, str]  # once the program is read: the methods that it lacks, and why

    @property
    def executors(self) -> Sequence[str]:
        """The ways to run it. Agreement with one is enough."""

    def drop_first_executor(self) -> bool:
        """Go on without it, since it rejects a call. False if no other one could take that."""

    def program(self) -> Program:
        """The model as it was saved, in the IR."""

    def load(self, executor: str) -> Loaded:
        """The model as it was saved, ready to run."""

    def is_raised_on_purpose(self, error: Exception) -> bool:
        """Whether the model's author raises it."""

    def explain(self, error: Exception) -> str:
        """Where in the model a call failed, and why, in one line."""

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        """Unpack what was saved along with the model. Returns the names that had to change."""


def open_source(path: Path, libraries: Sequence[str] = ()) -> Source:
    """A reader is imported after the quick refusals, since that imports torch, and perhaps onnx."""
    if (kind := identify(path)) == "exported":
        from unjit.converter.sources.exported.source import ExportedSource
        from unjit.converter.sources.zipped import Zipped

        return ExportedSource(Zipped(path), libraries)
    if kind == "onnx":
        from unjit.converter.sources.onnx.source import OnnxSource

        return OnnxSource(path)
    from unjit.converter.sources.torchscript.archive import Archive
    from unjit.converter.sources.torchscript.source import TorchScriptSource

    return TorchScriptSource(Archive(path), libraries)
