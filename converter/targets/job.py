"""What every target starts from: the recorded calls, and the source's IR, lowered with some of its sizes free."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.targets.calls import Calls, Sample, items_of
from unjit.converter.targets.order import Order
from unjit.converter.targets.results import Precision
from unjit.converter.targets.weights import bytes_of
from unjit.converter.values import Call, map_tensors, outline, refreshed, tensors
from unjit.converter.verify.observing import Recording, Subject
from unjit.converter.verify.sizes import stretched_to, with_fitting_lengths
from unjit.passes.ir import Program
from unjit.passes.lower import lower, lower_python
from unjit.passes.lower.ending import Ended, mark_end
from unjit.passes.lower.walk import Walk
from unjit.passes.pipeline import prepare_for_lowering
from unjit.passes.small.graph import Graph

Axes: TypeAlias = frozenset[tuple[int, int]]  # each is the number of an input, and an axis of it
Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of the inputs


class Lowering(NamedTuple):
    graph: Graph
    samples: list[Sample]  # the samples at the sizes that the graph was made from


class Job(Calls):
    def __init__(self, folder: Path, recording: Recording, order: Order) -> None:
        super().__init__(folder, recording, order.ends)
        self.order, self.precision = order, order.precision
        self._lowerings: dict[tuple[Axes, tuple[Shapes, ...], bool], Graph] = {}
        self._further: dict[Shapes, Sample | None] = {}
        self.quantizers: dict[int, tuple[Graph, Any]] = {}  # by the graph that each has calibrated
        own = None if order.as_pnnx else order.source.port_names
        counts = len(list(tensors(self.arguments))) + self.state_count, len(self.output_names)
        self.has_own_names = (
            own is not None and len(own[0]) == counts[0] and (bool(self.ends.until) or len(own[1]) == counts[1])
        )
        if own and self.has_own_names:
            self.input_names = [own[0][at] for at in self.kept_inputs]
            self.output_names = self.output_names if self.ends.until else own[1]
        elif order.as_pnnx:
            self.input_names, self.output_names = numbered_names(*map(len, self.samples[0]))

    @cached_property
    def program(self) -> Program:
        program = self.order.source.program()
        if self.ends.until:
            mark_end(program, self.ends.until)
        prepare_for_lowering(program, [self.arguments], self.order.options.skip)
        return program

    @cached_property
    def given_samples(self) -> list[Sample]:
        """The samples at the sizes that the user gave."""
        count = len(self.input_names) - self.state_count
        given = set(map(shapes_of, self._inputs_in(self.order.calls)))
        given = set() if self.order.options.static else given
        given.add(shapes_of(self.samples[0].inputs[:count]))
        return [sample for sample in self.samples if shapes_of(sample.inputs[:count]) in given]

    @cached_property
    def real_samples(self) -> list[Sample]:
        """The samples whose values the user gave, without duplicates."""
        count = len(self.input_names) - self.state_count
        wanted = set(map(_fingerprint, self._inputs_in(self.order.examples)))
        found = {_fingerprint(sample.inputs[:count]): sample for sample in reversed(self.samples)}
        own = {id(sample) for key, sample in found.items() if key in wanted}
        return [sample for sample in self.samples if id(sample) in own]

    def require_examples_of_images(self) -> None:
        """Reject examples that are not scaled as `--image` says. They would calibrate for almost flat pictures."""
        for at in self.image_inputs:
            counts = sum(each.inputs[at].flatten().bincount(minlength=256) for each in self.real_samples)
            assert isinstance(counts, Tensor)
            if counts[[0, 255]].sum() > 0.98 * counts.sum() or counts.count_nonzero() < 4:
                raise InputError(
                    f"converted to bytes, the pixels of {self.argument_names[at]} are nearly all of one or two values",
                    "Give examples as the model takes them: normalized with the mean and the deviation of --image.",
                )

    def _inputs_in(self, calls: Sequence[Call]) -> list[list[Tensor]]:
        alike = (call for call in calls if call.method == "forward" and outline(call.args) == outline(self.arguments))
        return list(filter(None, (self.inputs_of(call.args) for call in alike)))

    def declared_axes(self) -> Axes | None:
        """The input axes that the source declares free, or None if that is not known."""
        if (declared := self.order.source.free_axes) is None or (
            self.order.source.port_names and not self.has_own_names
        ):
            return None
        own = [(self.kept_inputs.index(number), axis) for number, axis in declared if number in self.kept_inputs]
        ranks = [x.dim() for x in self.samples[0].inputs]
        return frozenset(
            (at, axis - (at in self.image_inputs and axis > ranks[at] - 3))
            for at, axis in own
            if at not in self.image_inputs or axis != ranks[at] - 3
        )

    def lowered(self, samples: Sequence[Sample], free: Axes, *, with_blocks: bool = False) -> Lowering:
        """Lower the model, using the samples that differ from the first only in the free axes. Raises a `Refusal`."""
        samples = [each for each in samples if varying([samples[0], each]) <= free]
        examples = {shapes_of(each.inputs): each.inputs for each in reversed(samples)}
        key = free, tuple(dict.fromkeys(shapes_of(each.inputs) for each in samples)), with_blocks
        if key not in self._lowerings:
            names = {axis: self.name_of(axis) for axis in free}
            inputs = [examples[shapes] for shapes in key[1]]
            if self.order.from_python:
                with self.keeping_the_state():
                    graph = lower_python(self.model, partial(self.computed, fixes_noise=False), inputs, names)
            else:
                graph = lower(self.program, self._run, inputs, names, with_blocks=with_blocks)
            self._lowerings[key] = graph
            self._lowerings[key].guards.mark()
            self._require_whole_state(self._lowerings[key])
        self._lowerings[key].guards.rewind()
        return Lowering(self._lowerings[key], samples)

    def _require_whole_state(self, graph: Graph) -> None:
        """Reject an `--until` that cuts off the code which updates a state that the target uses."""
        for at, path in enumerate(self.state, -self.state_count):
            is_only_passed_on = graph.outputs[at] is graph.inputs[at] and graph.uses()[graph.inputs[at]] == 1
            if not is_only_passed_on and self.changes_behind_the_end(at):
                raise UnsupportedError(
                    f"self.{path} is used before {self.ends.until} ends, but is updated only after that",
                    "Give --until a module that ends after that change.",
                )

    def _run(self, interpreter: Walk, inputs: Sequence[Tensor]) -> list[Any]:
        stored = {each.path: each for module in self.program.root.walk() for each in module.attributes.values()}
        state = dict(zip(self.state, inputs[len(inputs) - self.state_count :], strict=True))
        interpreter.state |= {stored[path]: value for path, value in (self.settled | state).items() if path in stored}
        args, forward = self.filled(inputs, interpreter.apply), self.program.root.methods["forward"]
        try:
            results = interpreter.call(forward, dict(zip(forward.keywords, args, strict=False)))
        except Ended as ended:
            results = map_tensors(
                lambda x: interpreter.apply(Tensor.dequantize, x) if x.is_quantized else x, tuple(ended.results)
            )
        for attribute, value in interpreter.state.items():
            if attribute.path not in state and interpreter.varies(value):
                raise UnsupportedError(
                    f"self.{attribute.path} changes for some inputs, but for none of the examples",
                    "Add an --example that changes it, and it becomes the target's state.",
                )
        after = [interpreter.state[stored[path]] if path in stored else state[path] for path in state]
        return items_of((results, [args[index] for index in self.written], after))

    @contextmanager
    def at_precision(self, precision: Precision) -> Iterator[None]:
        self.precision = precision
        try:
            yield
        finally:
            self.precision = self.order.precision

    def name_of(self, axis: tuple[int, int]) -> str:
        """The name of a free size."""
        return f"{self.argument_names[axis[0]]}_{axis[1]}"

    def words_for(self, axes: Axes) -> str:
        return ", ".join(f"axis {axis} of {self.argument_names[number]}" for number, axis in sorted(axes))

    def axes_named(self, names: Sequence[str]) -> Axes:
        inputs = enumerate(self.samples[0].inputs)
        return frozenset((at, axis) for at, x in inputs for axis in range(x.dim()) if self.name_of((at, axis)) in names)

    def sample_at(self, shapes: Shapes) -> Sample | None:
        """What the source gives at other sizes, if it takes them."""
        if shapes not in self._further:
            source, generator = self.order.source, torch.Generator().manual_seed(2)
            inputs = with_fitting_lengths(
                list(map(stretched_to, self.samples[0].inputs, shapes)), self.samples[0].inputs
            )
            call = Call("forward", self.filled(refreshed(Call("forward", tuple(inputs)), generator).args))
            seen = Subject(source.load(source.executors[0])).run(call)
            found = self.samples_of([(call, seen)] * (seen.raised is None), list(self.initial_state.values()))
            self._further[shapes] = next((each for each in found if shapes_of(each.inputs) == shapes), None)
        return self._further[shapes]


def _fingerprint(inputs: Sequence[Tensor]) -> Any:
    return shapes_of(inputs), *(hash(bytes_of(x).numpy().tobytes()) for x in inputs)


def numbered_names(inputs: int, outputs: int) -> tuple[list[str], list[str]]:
    return [f"in{number}" for number in range(inputs)], [f"out{number}" for number in range(outputs)]


def shapes_of(inputs: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(x.shape) for x in inputs)


def varying(samples: Sequence[Sample]) -> Axes:
    return frozenset(
        (number, axis)
        for number, first in enumerate(samples[0].inputs)
        for axis, size in enumerate(first.shape)
        if any(each.inputs[number].shape[axis] != size for each in samples)
    )
