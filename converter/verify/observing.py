"""Make calls on a model, and note all that a caller could see."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unjit.converter.sources.loaded import Loaded, python_attributes
from unjit.converter.values import (
    KIND,
    Call,
    error_line,
    is_ordinary,
    plain,
    tensors,
    typed_arguments,
)
from unjit.converter.verify.comparison import (
    identical,
)
from unjit.converter.verify.steering import FixedNoise, Steering

COPIED_ELEMENTS = 4096  # state up to this size is compared by value, and larger state by `Tensor._version`
_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}  # the last two are an RNN's caches


@dataclass
class Observation:
    """All that a caller can see of one call, in plain values."""

    result: Any = None
    raised: str | None = None  # the exception's class and message
    written: dict[int, Any] = field(default_factory=dict)  # the arguments that the call changed, by position
    # For each tensor of the result, whether it is part of an input. None where the model's format has no views.
    views: list[bool] | None = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)  # the attributes that have changed since loading, by path
    attributes: list[str] = field(default_factory=list)  # the paths of all the model's attributes
    noise: str = ""  # "seeded" if it drew from torch's generator, and "fixed" if from the tables of `FixedNoise`
    inner: list[Tensor] = field(default_factory=list)  # intermediate values, for `Steering` another model
    rounds: bool = False  # the model rounds inside, so one flipped rounding can move the unsteered result any distance


Recording = list[tuple[Call, Observation]]


class Subject:
    """A freshly loaded model, whose calls are observed."""

    def __init__(self, loaded: Loaded) -> None:
        self.model = model = loaded.model.eval()
        self.has_views = loaded.has_views
        self.context, self._loaded = loaded.context, loaded
        self.error: Exception | None = None  # of the last call
        self._count = 0
        self._slots = {
            f"{path}.{name}" if path else name: read
            for path, module in model.named_modules(remove_duplicate=False)
            for name, read in loaded.attributes(module)
            if name not in _BOOKKEEPING
        }
        self._paths = list(self._slots)
        is_python = loaded.attributes is python_attributes
        self._names = [(path, module, set(vars(module))) for path, module in model.named_modules() if is_python]
        self.unsaved = {  # the buffers that are no part of the `state_dict`
            f"{path}.{name}" if path else name
            for path, module in model.named_modules(remove_duplicate=False)
            for name in module._non_persistent_buffers_set
        }
        with self.context():
            self._initial = {path: _imprint(read()) for path, read in self._slots.items()}

    def run(self, call: Call, like: Observation | None = None) -> Observation:
        """Make a call, with the noise and the inner values of `like`. The seed is the count of the calls so far."""
        seen, self.error = Observation(attributes=self._paths), None
        args = copy.deepcopy(call.args, {id(x): x.clone() for x in tensors(call.args) if x.layout != torch.strided})
        with torch.no_grad(), torch.random.fork_rng(devices=[]), self.context():
            seed = torch.default_generator.manual_seed(self._count).get_state()
            try:
                method = getattr(self.model, call.method)
                with ExitStack() as aids:
                    if like and like.noise == "fixed":
                        aids.enter_context(FixedNoise())
                    if like and like.inner:
                        aids.enter_context(Steering(like.inner))
                    result = (self.model if call.method == "forward" else method)(*typed_arguments(method, args))
            except Exception as error:
                seen.raised, self.error = error_line(error), error
            else:
                self._count += 1
                seen.result, seen.inner = plain(result), self._loaded.inner()
                seen.rounds = self._loaded.rounds
                seen.noise = self._loaded.noise or "seeded" * (not torch.equal(seed, torch.get_rng_state()))
                inputs = set(map(_storage, tensors(args))) - {None}
                seen.views = [_storage(tensor) in inputs for tensor in tensors(result)] if self.has_views else None
            after, before = plain(args), plain(call.args)
            seen.written = {index: arg for index, arg in enumerate(after) if not identical(arg, before[index])}
            self._add_new_attributes()
            for path, read in self._slots.items():
                if _has_changed(value := read(), self._initial[path]):
                    seen.state[path] = plain(value)
        return seen

    def _add_new_attributes(self) -> None:
        """Python code may set an attribute that the model did not have when it was loaded."""
        for path, module, names in self._names:
            for name in vars(module).keys() - names if len(vars(module)) != len(names) else ():
                self._slots[f"{path}.{name}".lstrip(".")] = partial(getattr, module, name, None)
                self._initial[f"{path}.{name}".lstrip(".")] = None

    def attribute(self, path: str) -> Any:
        with self.context():
            return plain(self._slots[path]()) if path in self._slots else {KIND: "missing attribute"}


class _Writes(NamedTuple):
    tensor: Tensor
    version: int


def _imprint(value: Any) -> Any:
    """Enough of a value to tell later whether it has changed, without copying the weights."""
    if isinstance(value, Tensor) and value.numel() > COPIED_ELEMENTS:
        return _Writes(value, value._version)
    if isinstance(value, list) and any(isinstance(item, Tensor) for item in value):
        return list(map(_imprint, value))
    return plain(value)


def _has_changed(value: Any, imprint: Any) -> bool:
    if value is imprint:  # most attributes are a layer's settings, of which `plain` makes no copy
        return False
    if isinstance(imprint, _Writes):
        return value is not imprint.tensor or value._version != imprint.version
    if type(value) in (list, tuple) and type(value) is type(imprint):
        return len(value) != len(imprint) or any(map(_has_changed, value, imprint))
    if isinstance(value, Tensor) and isinstance(imprint, Tensor) and is_ordinary(value) and is_ordinary(imprint):
        return value.dtype != imprint.dtype or not (torch.equal(value, imprint) or identical(value, imprint))
    return not identical(plain(value), imprint)


def _storage(tensor: Tensor) -> int | None:
    has_one = tensor.layout == torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_one else None


class Session:
    """Records calls on a model that may reject some of them."""

    def __init__(self, load: Callable[[], Loaded]) -> None:
        self.recording: Recording = []
        self._load = load
        self._subject = Subject(load())
        self._spoiled = False

    @property
    def error(self) -> Exception | None:
        return self._subject.error

    def make(self, call: Call) -> Observation:
        """Make a call, and keep it if it returns."""
        seen = self._subject.run(call)
        if seen.raised is None:
            self.keep(call, seen)
        else:
            self._spoiled |= not identical(seen.state, self.recording[-1][1].state if self.recording else {})
        return seen

    def keep(self, call: Call, seen: Observation) -> None:
        self.recording.append((call, seen))

    def attempt(self, candidates: Iterable[Call]) -> bool:
        """Make the first of these calls that the model accepts."""
        return any(self.make(call).raised is None for call in candidates)

    def finish(self) -> Recording:
        """Return the kept calls. If a rejected call changed the state, they are replayed on a fresh model."""
        del self._subject
        return replay(self._load(), self.recording) if self._spoiled else self.recording


def replay(loaded: Loaded, recording: Recording) -> Recording:
    subject = Subject(loaded)
    return [(call, subject.run(call)) for call, _ in recording]
