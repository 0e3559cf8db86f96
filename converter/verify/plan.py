"""Decide which calls a verification makes, by making them on the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import Example
from unjit.converter.sources.interface import Source
from unjit.converter.values import Call, is_ordinary, refreshed, tensors
from unjit.converter.verify.observing import Observation, Recording, Session
from unjit.converter.verify.sizes import other_sizes


def record_source(source: Source, examples: Sequence[Example], *, second_size: bool) -> Recording:
    """Record each method's examples, then its last example again with other values and at another size.

    Methods that need no arguments come last. The first call is repeated after each, to show the method's effect.
    """
    try:
        return _record(source, examples, second_size)
    except InputError:
        if source.drop_first_executor():
            with suppress(InputError):
                return _record(source, examples, second_size)
        raise


def _record(source: Source, examples: Sequence[Example], second_size: bool) -> Recording:
    generator = torch.Generator().manual_seed(1)
    session = Session(lambda: source.load(source.executors[0]))
    for method in source.methods:
        own = [example for example in examples if example.call.method == method]
        calls = [call for example in own for call in _make(session, source, example)]
        if not calls:
            continue
        session.attempt([refreshed(calls[-1], generator), calls[-1]])
        if second_size:
            session.attempt(refreshed(call, generator) for call in other_sizes(calls[-1]))
    exemplified = {example.call.method for example in examples}
    for name, signature in source.methods.items():
        if name not in exemplified and not signature.required:
            session.attempt([Call(name, ())])
            session.attempt([call for call, _ in session.recording[:1]])
    if not session.recording:
        raise InputError(f"no method of {source.path} could be run without arguments", "Give some with --example.")
    return session.finish()


def accepted_call(source: Source, example: Example) -> Call:
    """The example's call in a form that the source accepts. Raises an `InputError` if there is none."""
    return next(_make(Session(lambda: source.load(source.executors[0])), source, example))


def _make(session: Session, source: Source, example: Example) -> Iterator[Call]:
    """Make the example's call, and yield what the source accepted."""
    seen = session.make(example.call)
    if seen.raised is None:
        yield example.call
        if example.tame and _has_nans(seen) and session.attempt([example.tame]):
            yield example.tame
        return
    assert session.error is not None
    error = session.error
    if example.tame and session.attempt([example.tame]):
        yield example.tame
    elif source.is_raised_on_purpose(error) and session.recording and not example.tame:
        session.keep(example.call, seen)  # the author's own `raise`, which the generated model must have too
    else:
        raise _rejection(source, example, error)


def _has_nans(seen: Observation) -> bool:
    return any(is_ordinary(tensor) and bool(tensor.isnan().any()) for tensor in tensors(seen.result))


def _rejection(source: Source, example: Example, error: Exception) -> InputError:
    cause = source.explain(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in cause:
        return InputError(f"the source runs out of memory on {example.origin}", cause, "Give a smaller input.")
    advice = ["Check the shapes and dtypes" + (", or pass real values with --example call.pt" if example.tame else ".")]
    if source.free_axes is not None or source.kind == "ONNX":
        advice.append(f"To see the inputs that it declares: unjit inspect {source.path}")
        if "--input2" in example.origin:
            advice.append(
                "To free a size that the file fixes, convert it without --input2. "
                "Then give --input and --input2 to unjit export, which follows model.py."
            )
    elif recorded := source.recorded_inputs.get(example.call.method):
        origin = "It was traced with" if source.kind.startswith("TorchScript") else "Its recorded call has"
        advice.append(f"{origin}: {', '.join(map(str, recorded))}")
    signature = f"Its signature is {source.methods[example.call.method]}"
    return InputError(f"the source rejects {example.origin}", cause, signature, *advice)
