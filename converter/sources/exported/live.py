"""Models that are in memory: an `ExportedProgram`, or an `nn.Module`, which `torch.export` makes one of."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import io
import logging
import re
import traceback
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.sources.exported.running import flat_inputs
from unjit.converter.sources.exported.source import ExportedSource
from unjit.converter.sources.exported.trees import Nest
from unjit.converter.sources.interface import Parameter, Signature
from unjit.converter.sources.loaded import Attributes, Loaded, python_attributes
from unjit.converter.sources.zipped import Zipped
from unjit.converter.values import error_line, typed_arguments
from unjit.passes.ir import Program
from unjit.passes.ir.limit import READS_VALUES

_MOST_UNNAMED = 32  # arguments of a `forward(*args)`
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), contextlib.__file__, "<")


class ExportError(Exception):
    """torch.export cannot follow a module. `step` is what it was at, and `line` where that is, if that is known."""

    def __init__(self, error: Exception, module: str) -> None:
        reads_values = "data-dependent" in str(error).lower()
        self.module, self.step = module, "a branch" if reads_values else "code"
        self.cause = READS_VALUES if reads_values else f"torch.export cannot follow it ({error_line(error)[:200]})"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        self.line = f"line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""


def in_memory(program: Any, name: str, libraries: Sequence[str] = ()) -> ExportedSource:
    """torch cannot save most classes of inputs and outputs, so those are kept beside its archive."""
    entry, examples = program.module_call_graph[0], program.example_inputs
    own = entry.signature
    flat = [pytree.tree_structure(tuple(range(spec.num_leaves))) for spec in (own.in_spec, own.out_spec)]
    try:
        entry.signature, program._example_inputs = dataclasses.replace(own, in_spec=flat[0], out_spec=flat[1]), None
        with quietly():
            torch.export.save(program, file := io.BytesIO())
    except Exception as error:  # torch has no one class for what it cannot save
        raise UnsupportedError(f"torch cannot save the program of {name}", error_line(error)[:300]) from error
    finally:
        entry.signature, program._example_inputs = own, examples
    nests = _nest(own.in_spec), _nest(own.out_spec), own.forward_arg_names or []
    return ExportedSource(Zipped(Path(name), file), libraries, nests)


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


def exported(module: nn.Module, args: tuple[Any, ...], sizes: Mapping[int, Mapping[int, Any]]) -> Any:
    """`sizes` has the `Dim` of each axis that may be free, by the id of its tensor. Raises `ExportError`."""
    from torch.fx.experimental import _config

    shapes = torch.export.ShapesCollection()
    for tensor in (leaf for leaf in pytree.tree_leaves(args) if id(leaf) in sizes):
        shapes[tensor] = sizes[id(tensor)]
    stack = [""]
    hooks = [
        hook
        for path, part in module.named_modules()
        for hook in (
            part.register_forward_pre_hook(lambda *_, path=path: stack.append(path)),
            part.register_forward_hook(lambda *_: (stack.pop(), None)[1]),
        )
        if path
    ]
    try:
        # Or an axis of 1 in the example would stay at 1.
        with quietly(), _config.patch(backed_size_oblivious=True), torch.random.fork_rng(devices=[]):  # type: ignore[attr-defined]
            return torch.export.export(module, args, dynamic_shapes=shapes)
    except Exception as error:  # torch has no one class for what it cannot follow
        raise ExportError(error, stack[-1]) from error
    finally:
        for hook in hooks:
            hook.remove()


def copied(module: nn.Module) -> nn.Module:
    """In eval mode and on the CPU. `deepcopy` takes no tensor that autograd made, as `weight_norm` leaves one."""
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(x): x.detach().clone() for x in held if not x.is_leaf}).cpu().eval()


def python_signature(module: nn.Module) -> Signature:
    """In the words of TorchScript's annotations, which say what `--input 2` means."""
    parameters: list[Parameter] = []
    for each in inspect.signature(module.forward).parameters.values():
        if each.kind == each.VAR_POSITIONAL:
            parameters += [Parameter(f"{each.name}_{at}", "Tensor", "...") for at in range(_MOST_UNNAMED)]
        elif each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            default = None if each.default is each.empty else repr(each.default)
            parameters.append(Parameter(each.name, _annotation(each), default))
    return Signature("forward", tuple(parameters), "Any")


def _annotation(parameter: inspect.Parameter) -> str:
    hint = parameter.annotation
    if hint is parameter.empty:
        return type(parameter.default).__name__ if isinstance(parameter.default, int | float | str) else "Tensor"
    text = hint if isinstance(hint, str) else str(hint) if typing.get_origin(hint) else hint.__name__
    text = re.sub(r"\b(list|tuple|dict)\b", lambda found: found[0].title(), re.sub(r"\w+\.|(?<=\w)Tensor", "", text))
    return f"Optional[{text.removesuffix(' | None')}]" if text.endswith(" | None") else text


class LiveSource:
    """A module in memory, which stays as it is. Its program follows from a call, so `export` comes first."""

    kind = "a live module"
    shares_kernels = True
    executors: Sequence[str] = ("Python",)
    port_names: tuple[list[str], list[str]] | None = None
    free_axes: frozenset[tuple[int, int]] | None = None
    declared: list[tuple[int | str | None, ...]] | None = None

    def __init__(self, module: nn.Module, libraries: Sequence[str] = ()) -> None:
        self.path, self.libraries, self._module = Path(type(module).__name__), list(libraries), module
        self.methods = {"forward": python_signature(module)}
        self.recorded_inputs: dict[str, tuple[Any, ...]] = {}
        self.left_out: dict[str, str] = {}

    def export(self, calls: Sequence[tuple[Any, ...]]) -> None:
        """From the first of these that the module takes. Each size stays free unless its code fixes it."""
        module, args = copied(self._module), self._accepted(calls)
        tensors = (leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor))
        try:
            program = exported(
                module, args, {id(x): dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in tensors}
            )
        except ExportError as error:
            place = f"{error.module or 'the model'} ({type(module.get_submodule(error.module)).__name__})"
            raise UnsupportedError.listing(
                [(f"{error.cause},", ", ".join(filter(None, [place, error.line])))]
            ) from error
        self.exported = in_memory(program, str(self.path), self.libraries)
        self.methods, self.libraries = self.exported.methods, self.exported.libraries

    def _accepted(self, calls: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        module, errors = copied(self._module), []
        for args in calls:
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    module(*typed_arguments(module.forward, copy.deepcopy(args)))
            except Exception as error:
                errors.append(error_line(error)[:600])
            else:
                return typed_arguments(module.forward, copy.deepcopy(args))
        raise InputError(f"{self.path} rejects the first example", *errors[:1])

    def program(self) -> Program:
        return self.exported.program(is_live=True)

    def load(self, executor: str) -> Loaded:
        """It rejects what the program does not hold for, and gives its result in the same plain containers."""
        module, file, conditions = copied(self._module), self.exported.file, self.exported.conditions

        def check(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            for x, dtype, name in zip(flat_inputs(file, args, conditions), file.dtypes, file.sizes.names, strict=True):
                if dtype and x.dtype != dtype:
                    raise TypeError(f"it was exported only for {name} in {dtype}")
            return typed_arguments(module.forward, args)

        module.register_forward_pre_hook(check, prepend=True)
        module.register_forward_hook(lambda *call: file.result.filled(iter(pytree.tree_leaves(call[-1]))))
        return Loaded(module, attributes=_tensor_attributes)

    def drop_first_executor(self) -> bool:
        return False

    def is_raised_on_purpose(self, error: Exception) -> bool:
        return False

    def explain(self, error: Exception) -> str:
        return error_line(error)[:600]

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        return {}


def _tensor_attributes(module: nn.Module) -> Attributes:
    """The program has no others. If one that changes matters, a later result shows it."""
    return ((name, read) for name, read in python_attributes(module) if isinstance(read(), Tensor))
