"""Find an input for a model when the user gave none. The layers suggest candidates, which are tried on the source."""

from __future__ import annotations

import itertools
import math
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from unjit.converter.inputs.calls import Example, made_up, missing_input, with_recorded, with_token_ids
from unjit.converter.inputs.candidates import for_shapes, for_types
from unjit.converter.inputs.hints import Hints
from unjit.converter.inputs.specs import specs_in
from unjit.converter.sources.interface import Signature, Source
from unjit.converter.values import is_ordinary, tensors
from unjit.converter.verify.observing import Subject
from unjit.passes.ir import Program

_MOST_TRIES, _MOST_SECONDS, _MOST_ELEMENTS = 600, 30, 2**24
_MOST_POOR = 4  # after this many calls with empty or NaN results, the search settles for one of them


def with_assumed(
    source: Source, program: Program, given: list[Example], command: Sequence[str] | None
) -> list[Example]:
    """Add the calls that the file records, or else a guessed call that the main method accepts.

    `command` is for the error that asks for an input. Without it, none is needed, and the source is not run.
    """
    shapes, signature = source.declared, next(iter(source.methods.values()), None)
    given = [with_token_ids(source, program, each) for each in given]
    examples = with_recorded(source, program, given) if shapes is None else given
    if examples or (shapes is None and command is None):
        return examples
    if signature is None or (shapes is None and not signature.required):
        return examples
    guesses = _guesses(source, program, signature)
    if shapes is not None and all(isinstance(size, int) for shape in shapes for size in shape):
        return [replace(_example(signature, next(guesses)), assumed="")]
    small = (args for args in guesses if sum(math.prod(spec.shape) for spec in specs_in(args)) <= _MOST_ELEMENTS)
    candidates = (_example(signature, args) for args in itertools.islice(small, _MOST_TRIES))
    if command is None:
        return list(itertools.islice(candidates, 1))
    found, rejections = _accepted(source, candidates)
    if not found:
        raise missing_input(source, command, rejections[:1])
    return found[:1]


def likeliest(source: Source, program: Program) -> Sequence[Any]:
    """The most likely arguments for the main method. They are not tried on the source."""
    return next(_guesses(source, program, next(iter(source.methods.values()))), ())


def _guesses(source: Source, program: Program, signature: Signature) -> Iterator[list[Any]]:
    hints = Hints.of(program.root.methods[signature.name])
    if source.declared is None:
        return for_types(signature, hints)
    return for_shapes(signature, source.declared, source.recorded_inputs[signature.name], hints)


def _example(signature: Signature, args: Sequence[Any]) -> Example:
    words = [";".join(map(str, arg)) if isinstance(arg, list | tuple) else str(arg) for arg in args]
    flags = shlex.join(word for each in words for word in ("--input", each))
    return replace(made_up(signature, args, f"the input made from {flags}", {}), assumed=flags)


def _accepted(source: Source, candidates: Iterator[Example]) -> tuple[list[Example], list[str]]:
    """Return the usable examples, and the reasons why others were rejected.

    The result is the first example whose outputs are neither empty nor NaN, or else all examples that ran.
    """
    subject, ends = Subject(source.load(source.executors[0])), time.monotonic() + _MOST_SECONDS
    poor: list[Example] = []
    rejections = []
    for example in itertools.takewhile(lambda _: time.monotonic() < ends and len(poor) < _MOST_POOR, candidates):
        for call in filter(None, (example.call, example.tame)):
            if (seen := subject.run(call)).raised is None:
                if all(x.numel() and not x.isnan().any() for x in tensors(seen.result) if is_ordinary(x)):
                    return [example], []
                poor.append(example)
            elif subject.error:
                rejections.append(f"It rejects {example.assumed}: {source.explain(subject.error)}")
    return poor, rejections
