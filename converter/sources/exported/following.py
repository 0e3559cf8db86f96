"""Follow one call of a module with `torch.export`, and read the program that this gives."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.exported.file import InMemory
from unjit.converter.sources.exported.source import ExportedSource
from unjit.converter.sources.exported.trees import Nest
from unjit.converter.sources.zipped import Zipped
from unjit.converter.values import error_line
from unjit.passes.ir.limit import READS_VALUES

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), contextlib.__file__, "<")


class ExportError(Exception):
    """torch.export cannot follow a module. `step` is what it was at, and `line` where that is, if that is known."""

    def __init__(self, error: Exception, module: str) -> None:
        reads_values = "data-dependent" in str(error).lower()
        self.module, self.step = module, "a branch" if reads_values else "code"
        self.cause = READS_VALUES if reads_values else f"torch.export cannot follow it ({error_line(error)[:200]})"
        if unknown := re.search(r"Found <class '([\w.]+)'> in output", str(error)):
            self.cause = f"a result of class {unknown[1]} (return its tensors, or for transformers set use_cache=False)"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        self.line = f"line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""


def in_memory(program: Any, name: str, libraries: Sequence[str] = (), *, is_own: bool = False) -> ExportedSource:
    """torch cannot save most classes of inputs and outputs, so those are kept beside its archive."""
    entry, examples = program.module_call_graph[0], program.example_inputs
    own = entry.signature
    flat = [pytree.tree_structure(tuple(range(spec.num_leaves))) for spec in (own.in_spec, own.out_spec)]
    try:
        entry.signature, program._example_inputs = dataclasses.replace(own, in_spec=flat[0], out_spec=flat[1]), None
        with quietly():
            torch.export.save(program, file := io.BytesIO())
    except Exception as error:  # torch has no one class for what it cannot save
        raise UnsupportedError(
            f"torch cannot save the program of {name}", error_line(error).partition(" Original ")[0][:300]
        ) from error
    finally:
        entry.signature, program._example_inputs = own, examples
    given = InMemory(_nest(own.in_spec), _nest(own.out_spec), own.forward_arg_names or [], is_own)
    return ExportedSource(Zipped(Path(name), file), libraries, given)


def _nest(spec: Any) -> Nest:
    parts = list(map(_nest, spec.children()))
    if isinstance(spec.context, type) and hasattr(spec.context, "_fields"):
        return Nest("namedtuple", dict(zip(spec.context._fields, parts, strict=True)), spec.context.__name__)
    return Nest.of("leaf" if spec.is_leaf() else spec.type.__name__, spec.context, parts)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch.export prints and logs the graph that it has so far when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


class _KeepingStrides(torch.overrides.TorchFunctionMode):
    """`x.contiguous()` runs no op if the example already is, so the program would lack it."""

    def __init__(self) -> None:
        super().__init__()
        self.were_read = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.were_read |= function in (Tensor.is_contiguous, Tensor.stride)
        if function is Tensor.contiguous:  # of an alias, or torch would take the result for `x` from here on
            function, args = torch.ops.aten.contiguous.default, (torch.ops.aten.alias.default(args[0]), *args[1:])
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _without_stray_modes() -> Iterator[None]:
    """When a forward raises under torch.export, no hook runs, so `_KeepingStrides` would leave one mode switched on."""
    depth = torch._C._len_torch_function_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_function_stack() > depth:
            torch._C._pop_torch_function_stack()


def with_known_containers(result: Any) -> Any:
    """torch.export knows no dataclass that was not registered with it."""

    def known(leaf: Any) -> Any:
        return with_known_containers(dict(vars(leaf))) if dataclasses.is_dataclass(leaf) else leaf

    return pytree.tree_map(known, result) if any(map(dataclasses.is_dataclass, pytree.tree_leaves(result))) else result


def exported(module: nn.Module, args: tuple[Any, ...], sizes: Mapping[int, Mapping[int, Any]]) -> tuple[Any, bool]:
    """`sizes` has the `Dim` of each axis that may be free, by the id of its tensor. Raises `ExportError`.

    Returns the program, and whether the module's code looked at any strides.
    """
    from torch.export import _patches
    from torch.fx.experimental import _config

    shapes = torch.export.ShapesCollection()
    for tensor in (leaf for leaf in pytree.tree_leaves(args) if id(leaf) in sizes):
        shapes[tensor] = sizes[id(tensor)]
    stack, strides = [""], _KeepingStrides()
    with contextlib.ExitStack() as scope:
        for context in (
            quietly(),
            _without_stray_modes(),
            torch.random.fork_rng(devices=[]),
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]  # or an axis of 1 would stay 1
            _patches.register_lstm_while_loop_decomposition(),  # or a sequence would keep its length
            _patches.register_gru_while_loop_decomposition(),
            module.register_forward_pre_hook(lambda *_: (strides.__enter__(), None)[1]),
            module.register_forward_hook(lambda *_: strides.__exit__(None, None, None)),
            module.register_forward_hook(lambda *call: with_known_containers(call[-1])),
        ):
            scope.enter_context(context)
        for path, part in list(module.named_modules())[1:]:
            scope.enter_context(part.register_forward_pre_hook(lambda *_, path=path: stack.append(path)))
            scope.enter_context(part.register_forward_hook(lambda *_: (stack.pop(), None)[1]))
        try:
            return torch.export.export(module, args, dynamic_shapes=shapes), strides.were_read
        except Exception as error:  # torch has no one class for what it cannot follow
            raise ExportError(error, stack[-1]) from error
