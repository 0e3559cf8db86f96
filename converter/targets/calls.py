"""The model as a function of tensors, and the recorded calls in that form."""

from __future__ import annotations

import enum
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unjit.converter.errors import UnsupportedError
from unjit.converter.values import describe, is_ordinary, map_tensors, outline, tensors, typed_arguments
from unjit.converter.verify.comparison import identical
from unjit.converter.verify.judging import load_model
from unjit.converter.verify.observing import Observation, Recording
from unjit.passes.ir.sizes import Symbolic
from unjit.passes.ir.types import Instance, Member

_NUMPY_FLOATS = {torch.float16, torch.float32, torch.float64}


class Sample(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


class Calls:
    """Inputs are the tensors among the arguments, then the state that the model keeps between calls.

    Outputs are the tensors and numbers in the result, then the arguments that were written to, then the next state.
    """

    def __init__(self, folder: Path, recording: Recording) -> None:
        self.folder = folder
        forwards = itertools.takewhile(lambda row: row[0].method == "forward", recording)
        calls = [(call, seen) for call, seen in forwards if seen.raised is None]
        if not calls:
            raise UnsupportedError("a target holds only forward, and there is no example for it")
        call, seen = calls[0]
        self.arguments = call.args
        model = load_model(folder).requires_grad_(False)
        state, self.settled = _initial_state(model, calls)
        self._model, self.written, self.state = model, sorted(seen.written), list(state)
        self._first = calls[0]
        self.samples = list(self.samples_of(calls, list(state.values())))
        if not all(map(is_ordinary, itertools.chain(*self.samples[0]))):
            raise UnsupportedError("a target takes and returns plain tensors, not quantized, sparse or nested ones")
        self.samples = self.samples if state else _without_spoiled(self.samples)
        if odd := {x.dtype for x in itertools.chain(*self.samples[0]) if x.is_floating_point()} - _NUMPY_FLOATS:
            raise UnsupportedError(f"a target takes and returns what numpy can hold, which {odd.pop()} is not")
        if not self.samples[0].outputs:
            raise UnsupportedError("the model returns no tensor")

        arguments = dict(zip(_parameter_names(model), call.args, strict=False))
        names = _unique(
            [name for key, arg in arguments.items() for name, leaf in _leaves(arg, key) if isinstance(leaf, Tensor)],
            list(state),
            [name for name, _ in _leaves(seen.result, "output")],
            [name for index in sorted(seen.written) for name, _ in _leaves(call.args[index], f"written_{index}")],
            [f"next_{path}" for path in state],
        )
        count = len(self.samples[0].inputs)
        self.input_names, self.output_names = names[:count], names[count:]
        self.argument_names = names[:count]  # identifiers, whatever a target calls its inputs
        self.state_count = len(state)
        self.initial_state = dict(zip(self.input_names[count - len(state) :], state.values(), strict=True))
        self.fixed = [setting for key, arg in arguments.items() for setting in _settings(arg, key)]

    def filled(self, inputs: Iterable[Tensor]) -> tuple[Any, ...]:
        """The arguments of a call that has these inputs."""
        given = iter(inputs)
        return map_tensors(lambda _: next(given), self.arguments)

    def samples_of(self, calls: Recording, state: list[Tensor]) -> Iterator[Sample]:
        """Each call starts from the recorded state, so none depends on how a target did on the one before."""
        first_call, first = self._first
        for call, seen in calls:
            if outline(seen.state, sizes=True) != outline(first.state, sizes=True):
                if describe(call.args) == describe(first_call.args):
                    raise UnsupportedError("the model's state changes its kind or its size from call to call")
                return  # a state may have the sizes of the arguments
            after = [seen.state[path] for path in self.state]
            if outline(call.args) == outline(first_call.args):
                written = [seen.written.get(index, call.args[index]) for index in self.written]
                yield Sample([*tensors(call.args), *state], as_outputs((seen.result, written, after)))
            state = after

    def computed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What model.py gives for a target's inputs, to which it may write."""
        args, places = self.filled(inputs), [_place(self._model, path) for path in self.state]
        for (holder, name), value in zip(places, inputs[len(inputs) - len(places) :], strict=True):
            holder[name] = value
        result = self._model(*typed_arguments(self._model.forward, args))
        return as_outputs((result, [args[index] for index in self.written], [holder[name] for holder, name in places]))


def _settings(value: Any, name: str) -> list[str]:
    """All in an argument that is no tensor."""
    if not any(True for _ in tensors(value)):
        return [f"{name}={value!r}"]
    items = value.items() if isinstance(value, dict) else () if isinstance(value, Tensor) else enumerate(value)
    return [setting for key, item in items for setting in _settings(item, f"{name}_{key}")]


def _without_spoiled(samples: list[Sample]) -> list[Sample]:
    """Made-up values may be such that the model makes NaN of them, and a target is free to reject those."""
    sound = [each for each in samples if _has_nan(each.inputs) or not _has_nan(each.outputs)]
    return sound if sound and describe(sound[0].inputs) == describe(samples[0].inputs) else samples


def _has_nan(values: list[Tensor]) -> bool:
    return any(bool(value.isnan().any()) for value in values)


def _initial_state(model: nn.Module, calls: Recording) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors that calls change, and all else that the first call sets, which is also set on the model.

    A model that makes its state on the first call starts from zeros instead. Verification shows whether that is right.
    """
    seen: list[Observation] = [seen for _, seen in calls[:2]]
    state, settled = {}, {}
    for path in {**seen[0].state, **seen[-1].state}:
        first, second = seen[0].state.get(path), seen[-1].state.get(path)
        holder, name = _place(model, path)
        if isinstance(first, Tensor) and describe(first) == describe(second):
            is_ready = outline(holder[name], sizes=True) == outline(first, sizes=True)
            state[path] = holder[name].detach().clone() if is_ready else torch.zeros_like(first)
        elif identical(first, second) and not any(True for _ in tensors(first)):
            holder[name] = settled[path] = first
        else:
            raise UnsupportedError(f"self.{path} changes from call to call, and is not a tensor of a fixed size")
    return state, settled


def _place(model: nn.Module, path: str) -> tuple[dict[str, Any], str]:
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    holders: list[dict[str, Any]] = [module._buffers, module._parameters]
    return next((holder for holder in holders if name in holder), vars(module)), name


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in a value, or in its plain copy, with a name for each."""
    if isinstance(value, Tensor | int | float | Symbolic):
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{name}_{index}")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}_{key}")
    elif hasattr(value, "__dict__") and not isinstance(value, enum.Enum | Member | nn.Module):
        yield from _leaves(dict(sorted((value.fields if isinstance(value, Instance) else vars(value)).items())), name)


def items_of(value: Any) -> list[Any]:
    """The tensors and numbers in a result, in the order of a target's outputs."""
    return [leaf for _, leaf in _leaves(value, "")]


def as_outputs(value: Any) -> list[Tensor]:
    return [leaf if isinstance(leaf, Tensor) else torch.full((), leaf) for leaf in items_of(value)]


def _parameter_names(model: nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _unique(*groups: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}
    for wish in itertools.chain(*groups):
        stem = re.sub(r"[\W_]+", "_", wish, flags=re.ASCII).strip("_") or "input"
        names[next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in names)] = None
    return list(names)
