"""A program of torch.export as the source of a conversion."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from unjit.converter.errors import InputError, UnjitError, UnsupportedError
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.sources.exported.bounds import shortened_conditions
from unjit.converter.sources.exported.file import InMemory, Named, ProgramFile
from unjit.converter.sources.exported.modules import stack_entries
from unjit.converter.sources.exported.program import read_program
from unjit.converter.sources.exported.running import load_program
from unjit.converter.sources.exported.signature import Checks, Nesting, annotation, identifiers, leaf_types
from unjit.converter.sources.interface import Parameter, Signature
from unjit.converter.sources.libraries import load_libraries
from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.tensors import Mapped
from unjit.converter.sources.zipped import Zipped
from unjit.converter.values import dtype_name, error_line
from unjit.passes.ir import Program
from unjit.passes.ir.traits import base_of


class ExportedSource:
    kind = description = "an exported program"
    shares_kernels = True
    executors: Sequence[str] = ("its nodes",)
    port_names: tuple[list[str], list[str]] | None = None
    declared: list[tuple[int | str | None, ...]] | None = None

    def __init__(self, archive: Zipped, libraries: Sequence[str] = (), given: InMemory | None = None) -> None:
        self.archive, self.path, self.extra_files = archive, archive.path, archive.extra_files
        self.left_out: dict[str, str] = {}
        with self._reading():
            self.file = file = ProgramFile(archive.records, archive.read, given)
            self.conditions = shortened_conditions(file.sizes)
            self.ops = Counter(base_of(step.target) for step in file.graph.every_step() if "::" in step.target)
            self.methods = {"forward": _signature(file)}
            specs = [
                each if not isinstance(each, Named) else TensorSpec(tuple(shape), dtype) if dtype else shape
                for each, shape, dtype in zip(file.inputs, file.example_shapes, file.dtypes, strict=True)
            ]
        self.libraries = load_libraries([op for op in self.ops if not op.startswith("higher_order::")], libraries)
        self.recorded_inputs: dict[str, tuple[Any, ...]] = {"forward": _plain(file.arguments.filled(iter(specs)))}
        shapes = [shape or {} for shape, dtype in zip(file.sizes.shapes, file.dtypes, strict=True) if dtype]
        self.free_axes: frozenset[tuple[int, int]] | None = frozenset(
            (at, axis) for at, shape in enumerate(shapes) for axis, size in shape.items() if isinstance(size, str)
        )

    @property
    def declared_inputs(self) -> list[str]:
        sizes = self.file.sizes
        return [
            f"{name}: {dtype_name(dtype)}[{', '.join('?' if isinstance(n, str) else str(n) for n in shape.values())}]"
            if dtype and shape is not None
            else name + f"={value!r}" * (not isinstance(value, Named))
            for name, value, shape, dtype in zip(
                sizes.names, self.file.inputs, sizes.shapes, self.file.dtypes, strict=True
            )
        ]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (UnjitError, MemoryError):
            raise
        except NotImplementedError as error:
            raise UnsupportedError.listing([(str(error), str(self.path))]) from error
        except Exception as error:  # the JSON may hold anything in any place
            raise InputError(f"{self.path} is damaged", error_line(error)[:300]) from error

    def _tensors(self) -> dict[str, Tensor]:
        with self._reading():
            return self.file.tensors(Mapped(self.archive).bytes_of)

    def program(self, *, checks: Checks = "sizes") -> Program:
        with self._reading():
            return read_program(self.file, self._tensors(), self.conditions, checks=checks)

    def load(self, executor: str) -> Loaded:
        return load_program(self.file, self._tensors())

    def drop_first_executor(self) -> bool:
        return False

    def is_raised_on_purpose(self, error: Exception) -> bool:
        return False

    def explain(self, error: Exception) -> str:
        cause = error_line(error).partition(": ")[2][:600]
        if (step := getattr(error, "step", None)) is None:
            return cause
        _, path, class_name = (stack_entries(step.stack) or [("", "", "")])[-1]
        return (
            f"in {path or 'the model'}"
            + f" ({class_name.rpartition('.')[2]})" * bool(path)
            + f": {step.target}: {cause}"
        )

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        return self.archive.write_extra_files(folder)


def _signature(file: ProgramFile) -> Signature:
    nesting, leaves, nests = Nesting(), iter(leaf_types(file.inputs)), file.arguments.parts
    types = (annotation(nesting.type_of(nest, leaves)) for nest in nests.values())
    parameters = map(Parameter, identifiers(list(nests), "arg"), (t.replace("None", "Optional[Tensor]") for t in types))
    return Signature(
        "forward", tuple(parameters), annotation(nesting.type_of(file.result, iter(leaf_types(file.results))))
    )


def _plain(value: Any) -> Any:
    """Calls are kept in plain tuples."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return (
        (list if isinstance(value, list) else tuple)(map(_plain, value)) if isinstance(value, tuple | list) else value
    )
