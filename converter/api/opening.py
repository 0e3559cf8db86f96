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

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.inputs.calls import GivenExample, given_examples
from unjit.converter.sources.interface import Source, open_source
from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.torchscript.running.jit import saved_if_scripted
from unjit.converter.values import Call
from unjit.converter.verify.comparison import identical
from unjit.converter.verify.observing import Subject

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
    from unjit.converter.sources.exported.following import in_memory  # only a model in memory needs these
    from unjit.converter.sources.exported.live import LiveSource, copied

    if isinstance(model, torch.export.ExportedProgram):
        return in_memory(model, str(name_of(model)), libraries)
    if not isinstance(model, nn.Module):
        raise InputError(f"a model is a file, an nn.Module or an ExportedProgram, and this is a {type(model).__name__}")
    source = LiveSource(model, libraries)
    calls = given_examples(source, inputs, examples)
    if not calls and source.methods["forward"].required:
        raise InputError(
            f"{source.path} needs an example call, and none is given",
            'Add examples=[(x,)] with real arguments, or inputs=["1x3x224x224"] with their shapes.',
        )
    first = calls[0] if calls else None
    tries = [each for each in (first.call, first.tame) if each] if first else [Call("forward", ())]
    _require_state_in_buffers(copied(model), tries[-1])
    source.export([each.args for each in tries])
    return source


def _require_state_in_buffers(model: nn.Module, call: Call) -> None:
    """torch.export takes any other attribute for a constant, however each call changes it."""
    subject, buffers = Subject(Loaded(model)), dict(model.named_buffers(remove_duplicate=False))
    first, second = (subject.run(call).state for _ in range(2))
    if changing := [path for path in second if path not in buffers and not identical(first.get(path), second[path])]:
        raise UnsupportedError(
            f"self.{changing[0]} changes from call to call, and torch.export follows only the state in buffers",
            "Make it a tensor with register_buffer, or convert torch.jit.script(model).",
        )
