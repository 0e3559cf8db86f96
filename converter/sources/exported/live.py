"""An `nn.Module` in memory as the source of a conversion."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.sources.exported.following import ExportError, exported, in_memory, with_known_containers
from unjit.converter.sources.exported.running import flat_inputs
from unjit.converter.sources.interface import Parameter, Signature
from unjit.converter.sources.loaded import Attributes, Loaded, python_attributes
from unjit.converter.values import error_line, typed_arguments
from unjit.passes.ir import Program

_MOST_UNNAMED = 32  # arguments of a `forward(*args)`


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
            program, self._reads_strides = exported(
                module, args, {id(x): dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in tensors}
            )
        except ExportError as error:
            place = f"{error.module or 'the model'} ({type(module.get_submodule(error.module)).__name__})"
            raise UnsupportedError.listing(
                [(f"{error.cause},", ", ".join(filter(None, [place, error.line])))]
            ) from error
        self.exported = in_memory(program, str(self.path), self.libraries, is_own=True)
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
        return self.exported.program(checks="strides" if self._reads_strides else "dtypes")

    def load(self, executor: str) -> Loaded:
        """It rejects what the program does not hold for, and gives its result in the same plain containers."""
        module, file, conditions = copied(self._module), self.exported.file, self.exported.conditions

        def check(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            try:
                inputs = flat_inputs(file, args, conditions)
                for x, dtype, name in zip(inputs, file.dtypes, file.sizes.names, strict=True):
                    if dtype and (x.dtype != dtype or (self._reads_strides and not x.is_contiguous())):
                        raise ValueError(
                            f"it was exported only for a {'contiguous ' * (x.dtype == dtype)}{name} in {dtype}"
                        )
            except ValueError as error:
                raise ValueError(
                    f"the program that torch.export made from the first call does not take this one: {error}"
                ) from None
            return typed_arguments(module.forward, args)

        module.register_forward_pre_hook(check, prepend=True)
        module.register_forward_hook(
            lambda *call: file.result.filled(iter(pytree.tree_leaves(with_known_containers(call[-1]))))
        )
        return Loaded(module, _without_fused_attention, _tensor_attributes)

    def drop_first_executor(self) -> bool:
        return False

    def is_raised_on_purpose(self, error: Exception) -> bool:
        return False

    def explain(self, error: Exception) -> str:
        return error_line(error)[:600]

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        return {}


@contextlib.contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Without gradients, torch's attention layers run a fused kernel that no program holds."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _tensor_attributes(module: nn.Module) -> Attributes:
    """The program has only those that are tensors."""
    return ((name, read) for name, read in python_attributes(module) if isinstance(read(), Tensor))
