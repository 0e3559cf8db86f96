"""What every target starts from: the recorded calls, and the source's IR, lowered with some of its sizes free."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from unjit.converter.targets.calls import Calls, Sample, items_of
from unjit.converter.targets.order import Order
from unjit.converter.values import Call, refreshed, tensors
from unjit.converter.verify.observing import Recording, Subject
from unjit.converter.verify.sizes import stretched_to
from unjit.passes.analysis.interpreter import Interpreter
from unjit.passes.ir import Program
from unjit.passes.lower import lower
from unjit.passes.pipeline import prepare_for_lowering
from unjit.passes.small.graph import Graph

Axes: TypeAlias = frozenset[tuple[int, int]]  # each is the number of an input, and an axis of it
Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of the inputs


class Lowering(NamedTuple):
    graph: Graph
    samples: list[Sample]  # those at the sizes that it was made from


class Job(Calls):
    def __init__(self, folder: Path, recording: Recording, order: Order) -> None:
        super().__init__(folder, recording)
        self.order, self.precision = order, order.precision
        self._lowerings: dict[tuple[Axes, tuple[Shapes, ...], bool], Graph] = {}
        self._further: dict[Shapes, Sample | None] = {}
        own = None if order.as_pnnx else order.source.port_names
        self.has_own_names = own is not None and tuple(map(len, own)) == tuple(map(len, self.samples[0]))
        if own and self.has_own_names:
            self.input_names, self.output_names = own
        elif order.as_pnnx:
            self.input_names, self.output_names = numbered_names(*map(len, self.samples[0]))

    @cached_property
    def program(self) -> Program:
        program = self.order.source.program()
        prepare_for_lowering(program, [self.arguments], self.order.options.skip)
        return program

    @cached_property
    def given_samples(self) -> list[Sample]:
        """Those at the user's own sizes."""
        count = len(self.input_names) - self.state_count
        given = {shapes_of(list(tensors(call.args))) for call in self.order.calls if call.method == "forward"}
        given = set() if self.order.options.static else given
        given.add(shapes_of(self.samples[0].inputs[:count]))
        return [sample for sample in self.samples if shapes_of(sample.inputs[:count]) in given]

    def lowered(self, samples: Sequence[Sample], free: Axes, *, with_blocks: bool = False) -> Lowering:
        """From those samples that differ from the first only in the free axes. Raises a `Refusal`."""
        samples = [each for each in samples if varying([samples[0], each]) <= free]
        examples = {shapes_of(each.inputs): each.inputs for each in reversed(samples)}
        key = free, tuple(dict.fromkeys(shapes_of(each.inputs) for each in samples)), with_blocks
        if key not in self._lowerings:
            names = {axis: self.name_of(axis) for axis in free}
            self._lowerings[key] = lower(
                self.program, self._run, [examples[shapes] for shapes in key[1]], names, with_blocks=with_blocks
            )
            self._lowerings[key].guards.mark()
        self._lowerings[key].guards.rewind()
        return Lowering(self._lowerings[key], samples)

    def _run(self, interpreter: Interpreter, inputs: Sequence[Tensor]) -> list[Any]:
        stored = {each.path: each for module in self.program.root.walk() for each in module.attributes.values()}
        state = dict(zip(self.state, inputs[len(inputs) - self.state_count :], strict=True))
        interpreter.state |= {stored[path]: value for path, value in (self.settled | state).items() if path in stored}
        args, forward = self.filled(inputs), self.program.root.methods["forward"]
        results = interpreter.call(forward, dict(zip(forward.keywords, args, strict=False)))
        after = [interpreter.state[stored[path]] if path in stored else state[path] for path in state]
        return items_of((results, [args[index] for index in self.written], after))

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
            inputs = map(stretched_to, self.samples[0].inputs, shapes)
            call = refreshed(Call("forward", self.filled(inputs)), generator)
            seen = Subject(source.load(source.executors[0])).run(call)
            found = self.samples_of([(call, seen)] * (seen.raised is None), list(self.initial_state.values()))
            self._further[shapes] = next((each for each in found if shapes_of(each.inputs) == shapes), None)
        return self._further[shapes]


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
