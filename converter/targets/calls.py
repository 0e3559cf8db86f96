"""The model as a function of tensors, and the recorded calls in that form."""

from __future__ import annotations

import enum
import inspect
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.targets.ends import (
    Reached,
    after_each_module,
    fits_image,
    from_pixels,
    require_one_call,
    to_pixels,
)
from unjit.converter.targets.results import Ends
from unjit.converter.values import describe, is_ordinary, map_tensors, outline, tensors, typed_arguments
from unjit.converter.verify.comparison import identical
from unjit.converter.verify.judging import load_model
from unjit.converter.verify.observing import Observation, Recording
from unjit.converter.verify.steering import FixedNoise
from unjit.passes.ir.sizes import Symbolic
from unjit.passes.ir.types import Instance, Member

_NUMPY_FLOATS = {torch.float16, torch.float32, torch.float64}


class Sample(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]


class Calls:
    """Inputs are the tensors among the arguments, then the state that the model keeps between calls.

    Outputs are the tensors and numbers in the result, then the arguments that were written to, then the next state.
    In `ends`, `fix` removes inputs, `image` turns inputs into bytes, and `until` makes a module's output the result.
    """

    def __init__(self, folder: Path, recording: Recording, ends: Ends) -> None:
        self.folder, self.recording, self.ends = folder, recording, ends
        forwards = itertools.takewhile(lambda row: row[0].method == "forward", recording)
        calls = [(call, seen) for call, seen in forwards if seen.raised is None]
        if not calls:
            raise UnsupportedError("only the forward method can be exported, and it has no example input")
        call, seen = calls[0]
        self.arguments, self.draws = call.args, any(seen.noise for _, seen in calls)
        model = load_model(folder).requires_grad_(False)
        state, self.settled = _initial_state(model, calls)
        alike = [seen for other, seen in calls if outline(other.args) == outline(call.args)]
        self.model, self.state = model, list(state)
        self.written = sorted({index for each in alike for index in each.written})
        self._first, self._at_start = calls[0], state | self.settled
        arguments = dict(zip(_parameter_names(model), call.args, strict=False))
        given = [
            (key, name, x) for key, arg in arguments.items() for name, x in _leaves(arg, key) if isinstance(x, Tensor)
        ]
        self._held, self._images = _held(given, ends.fix, arguments), _images(given, ends)
        self._initial = list(state.values())
        if ends.until:
            require_one_call(ends.until, self.finished_modules())
        self.samples = list(self.samples_of(calls, list(state.values())))
        if not all(map(is_ordinary, itertools.chain(*self.samples[0]))):
            raise UnsupportedError("a target takes and returns plain tensors, not quantized, sparse or nested ones")
        self.samples = self.samples if state else _without_spoiled(self.samples)
        if odd := {x.dtype for x in itertools.chain(*self.samples[0]) if x.is_floating_point()} - _NUMPY_FLOATS:
            raise UnsupportedError(f"a target cannot take or return {odd.pop()}, since numpy lacks that dtype")
        if not self.samples[0].outputs:
            raise UnsupportedError("the model returns no tensor")

        result = (
            self._result(self.filled(x.clone() for x in self.samples[0].inputs), self._initial)
            if ends.until
            else seen.result
        )
        # Positions among the model's inputs.
        self.kept_inputs = [at for at in range(len(given)) if at not in self._held]
        self.image_inputs = [self.kept_inputs.index(at) for at in self._images]
        names = _unique(
            [given[at][1] for at in self.kept_inputs],
            list(state),
            [name for name, _ in _leaves(result, "output")],
            [name for index in self.written for name, _ in _leaves(call.args[index], f"written_{index}")],
            [f"next_{path}" for path in state],
        )
        count = len(self.samples[0].inputs)
        self.input_names, self.output_names = names[:count], names[count:]
        self.argument_names = names[:count]  # identifiers, whatever a target calls its inputs
        self.state_count = len(state)
        self.initial_state = dict(zip(self.input_names[count - len(state) :], state.values(), strict=True))
        self.fixed = [setting for key, arg in arguments.items() for setting in _settings(arg, key)]
        self.fixed += [
            f"{given[at][1]}={x.item()!r}" if x.numel() == 1 else f"the example's {given[at][1]}"
            for at, x in self._held.items()
        ]

    def filled(self, inputs: Iterable[Tensor], apply: Callable[..., Tensor] = operator.call) -> tuple[Any, ...]:
        """The model's arguments for these target inputs. `apply(function, x)` runs the conversion of an image input."""
        given, places = iter(inputs), itertools.count()

        def argument(_: Tensor) -> Tensor:
            if (at := next(places)) in self._held:
                return self._held[at].clone()
            return apply(partial(from_pixels, self.ends.image), next(given)) if at in self._images else next(given)  # type: ignore[arg-type]

        return map_tensors(argument, self.arguments)

    def inputs_of(self, args: tuple[Any, ...]) -> list[Tensor] | None:
        """The target's inputs for these arguments. None if a `--fix` argument has a different value in this call."""
        given = list(tensors(args))
        if not all(identical(given[at], x) for at, x in self._held.items()):
            return None
        own = ((at, x) for at, x in enumerate(given) if at not in self._held)
        return [to_pixels(self.ends.image, x) if at in self._images else x for at, x in own]  # type: ignore[arg-type]

    def samples_of(self, calls: Recording, state: list[Tensor]) -> Iterator[Sample]:
        """Each call starts from the recorded state, so none depends on how a target did on the one before."""
        first_call, first = self._first
        for call, seen in calls:
            now = self._at_start | seen.state
            if outline(now, sizes=True) != outline(self._at_start | first.state, sizes=True):
                if describe(call.args) == describe(first_call.args):
                    raise UnsupportedError("the model's state changes its kind or its size from call to call")
                return  # a state may have the sizes of the arguments
            after = [now[path] for path in self.state]
            if outline(call.args) == outline(first_call.args) and (inputs := self.inputs_of(call.args)) is not None:
                written = [seen.written.get(index, call.args[index]) for index in self.written]
                is_other = self.ends.until or self._images or self.draws
                yield Sample(
                    [*inputs, *state],
                    self.outputs_for([*inputs, *state]) if is_other else as_outputs((seen.result, written, after)),
                )
            state = after

    @torch.no_grad()
    def outputs_for(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [x.clone() for x in self.computed([x.clone() for x in inputs])]

    @contextmanager
    def keeping_the_state(self) -> Iterator[None]:
        """For a call whose tensors must not stay in the model."""
        before = [
            (holder, name, holder.get(name)) for holder, name in (_place(self.model, path) for path in self.state)
        ]
        try:
            yield
        finally:
            for holder, name, value in before:
                holder[name] = value

    def computed(self, inputs: Sequence[Tensor], *, fixes_noise: bool = True) -> list[Tensor]:
        """What model.py gives for a target's inputs, to which it may write."""
        args, places = self.filled(inputs), [_place(self.model, path) for path in self.state]
        result = self._result(args, inputs[len(inputs) - len(places) :], fixes_noise=fixes_noise)
        return as_outputs((result, [args[index] for index in self.written], [holder[name] for holder, name in places]))

    def _result(
        self,
        args: tuple[Any, ...],
        state: Sequence[Tensor],
        note: Callable[[str, Any], None] | None = None,
        *,
        fixes_noise: bool = True,
    ) -> Any:
        def stop(path: str, output: Any) -> None:
            if path == self.ends.until:
                raise Reached(output)

        for path, value in zip(self.state, state, strict=True):
            holder, name = _place(self.model, path)
            holder[name] = value.clone()
        try:
            with (
                after_each_module(self.model, note or stop),
                FixedNoise() if self.draws and fixes_noise else nullcontext(),
            ):
                return self.model(*typed_arguments(self.model.forward, args))
        except Reached as reached:
            return map_tensors(lambda x: x.dequantize() if x.is_quantized else x, reached.output)

    @torch.no_grad()
    def changes_behind_the_end(self, at: int) -> bool:
        """Whether the whole model leaves state `at` with another value than the target that ends at `--until` does.

        `at` is a negative index into the state.
        """
        for inputs, outputs in self.samples if self.ends.until else ():
            self._result(self.filled(x.clone() for x in inputs), inputs[-self.state_count :], lambda *_: None)
            holder, name = _place(self.model, self.state[at])
            if not identical(holder[name], outputs[at]):
                return True
        return False

    @torch.no_grad()
    def finished_modules(self) -> list[str]:
        """The modules that return tensors or numbers in the first call, in the order in which they finish."""
        finished: list[str] = []
        args = map_tensors(torch.clone, self.arguments)
        self._result(
            args, self._initial, lambda path, output: finished.extend([path] * bool(path and items_of(output)))
        )
        return finished

    def modules_called_once(self) -> list[str]:
        finished = self.finished_modules()
        finished = finished[: finished.index(self.ends.until) + 1] if self.ends.until else finished
        return [path for path, count in Counter(finished).items() if count == 1]


Given = Sequence[tuple[str, str, Tensor]]  # for each input tensor: its argument's name, its own name, and the tensor


def _held(given: Given, names: Sequence[str], arguments: Collection[str]) -> dict[int, Tensor]:
    if unknown := [name for name in names if name not in arguments and all(name != own for _, own, _ in given)]:
        raise InputError(f"--fix {unknown[0]} is not an argument of forward", f"It has: {', '.join(arguments)}")
    held = {at: x for at, (*own, x) in enumerate(given) if not set(own).isdisjoint(names)}
    if held and len(held) == len(given):
        raise InputError("--fix names every tensor argument, so the target would have no input")
    return held


def _images(given: Given, ends: Ends) -> list[int]:
    if ends.image is None:
        return []
    found = [at for at, (*own, x) in enumerate(given) if fits_image(ends.image, x) and set(own).isdisjoint(ends.fix)]
    if not found:
        channels = "1, 3 or 4 channels" if len(ends.image.mean) == 1 else f"{len(ends.image.mean)} channels"
        raise InputError(
            f"--image needs a float32 argument with {channels}, a height and a width",
            f"The model takes {describe(tuple(x for *_, x in given))}",
        )
    sizes = {at: given[at][2].shape[-3:].numel() for at in found}  # a mask or a camera's matrix is smaller
    return [at for at in found if sizes[at] == max(sizes.values())]


def _settings(value: Any, name: str) -> list[str]:
    """The parts of an argument that are not tensors, each as `name=value`."""
    if not any(True for _ in tensors(value)):
        return [f"{name}={value!r}"]
    items = value.items() if isinstance(value, dict) else () if isinstance(value, Tensor) else enumerate(value)
    return [setting for key, item in items for setting in _settings(item, f"{name}_{key}")]


def _without_spoiled(samples: list[Sample]) -> list[Sample]:
    """Drop the samples whose outputs have NaN although their inputs do not.

    Made-up values can cause this, and a target may reject them.
    """
    sound = [each for each in samples if _has_nan(each.inputs) or not _has_nan(each.outputs)]
    return sound if sound and describe(sound[0].inputs) == describe(samples[0].inputs) else samples


def _has_nan(values: list[Tensor]) -> bool:
    return any(bool(value.isnan().any()) for value in values)


def _initial_state(model: nn.Module, calls: Recording) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors that calls change, and the other attributes that the first call sets.

    The latter are also set on the model.

    A model that makes its state on the first call starts from zeros instead. Verification shows whether that is right.
    """
    seen: list[Observation] = [seen for _, seen in calls[:2]]
    state, settled = {}, {}
    same_sizes = [each for call, each in calls if describe(call.args) == describe(calls[0][0].args)]
    for path in {path: None for each in seen + same_sizes for path in each.state}:
        holder, name = _place(model, path)
        first, second = (each.state.get(path, holder.get(name)) for each in (seen[0], seen[-1]))
        if isinstance(first, Tensor) and describe(first) == describe(second):
            is_ready = outline(holder.get(name), sizes=True) == outline(first, sizes=True)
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
    if isinstance(value, Tensor | int | float | Symbolic | torch.SymInt | torch.SymFloat | torch.SymBool):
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
