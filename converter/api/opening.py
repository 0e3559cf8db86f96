"""Open what `convert` is given: a file, or a model that is in memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import GivenExample, given_examples
from unjit.converter.sources.interface import Source, open_source
from unjit.converter.sources.torchscript.running.jit import saved_if_scripted

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Model: TypeAlias = "str | os.PathLike[str] | nn.Module | ExportedProgram"


def is_file(model: Model) -> bool:
    return isinstance(model, str | os.PathLike)


def name_of(model: Model) -> Path:
    """A model in memory goes by its class."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    return Path(getattr(model, "original_name", type(model).__name__) if isinstance(model, nn.Module) else "model")


@contextmanager
def opened(
    model: Model, libraries: Sequence[str], inputs: Sequence[Any], examples: Sequence[GivenExample]
) -> Iterator[Source]:
    if isinstance(model, str | os.PathLike):
        yield open_source(Path(model), libraries)
        return
    with tempfile.TemporaryDirectory() as folder:
        is_script = saved_if_scripted(model, path := Path(folder, name_of(model)))
        yield open_source(path, libraries) if is_script else _exported(model, libraries, inputs, examples)


def _exported(model: Any, libraries: Sequence[str], inputs: Sequence[Any], examples: Sequence[GivenExample]) -> Source:
    from unjit.converter.sources.exported.live import LiveSource, in_memory  # which imports torch's compiler

    if isinstance(model, torch.export.ExportedProgram):
        return in_memory(model, str(name_of(model)), libraries)
    if not isinstance(model, nn.Module):
        raise InputError(f"a model is a file, an nn.Module or an ExportedProgram, and this is a {type(model).__name__}")
    source = LiveSource(model, libraries)
    calls = given_examples(source, inputs, examples)
    if not calls and source.methods["forward"].required:
        raise InputError(
            f"{source.path} is converted by following a call, and none is given",
            'Add examples=[(x,)] with real arguments, or inputs=["1x3x224x224"] with their shapes.',
        )
    first = calls[0] if calls else None
    source.export([each.args for each in (first.call, first.tame) if each] if first else [()])
    return source
