"""A model in memory, whatever file it came from."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Context = Callable[[], AbstractContextManager[Any]]


Attributes = Iterator[tuple[str, Callable[[], Any]]]  # each name, with a way to read it


def python_attributes(module: nn.Module) -> Attributes:
    return ((name, partial(getattr, module, name)) for name in [*vars(module), *module._parameters, *module._buffers])


class Loaded(NamedTuple):
    """A model that is ready to run."""

    model: nn.Module
    context: Context = nullcontext  # in which it runs
    attributes: Callable[[Any], Attributes] = python_attributes  # of one of its modules
    has_views: bool = True  # its format can tell a view from a copy
    noise: str = ""  # as an `Observation` has it, if that cannot be seen from torch's generator
    inner: Callable[[], list[Tensor]] = list  # some of the values that the last call went through
    rounds: bool = False  # it quantizes its activations


def load_library(library: str) -> None:
    """Register custom ops, from a shared library's path or a module's name."""
    if Path(library).is_file():
        torch.ops.load_library(library)
    else:
        importlib.import_module(library)
