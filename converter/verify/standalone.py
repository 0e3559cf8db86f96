"""Check that model.py, beside this file, is the model that it was converted from.

    python check.py           against the results recorded in reference.pt, within a tolerance
    python check.py SOURCE    against the TorchScript or ONNX file itself, on fresh inputs

Both sides make the same calls in a row, in eval mode, from equal state and seeds. They must agree in
what they return or raise, in what they write to their inputs, and in the state that they keep.
The exit status is 0 if they do, 1 if they differ, and 2 if the check could not be made.
"""

# unjit copies this file into every output folder, so it may import only torch and the standard library.
# ONNX's packages are imported when the source is an ONNX file.

from __future__ import annotations

import argparse
import copy
import enum
import importlib
import inspect
import math
import os
import re
import shutil
import sys
import tempfile
import types
import typing
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

FORMAT = 1
EXECUTORS = ("plain", "optimising")
RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
SENTINEL = 1e9  # masks are filled with numbers from here up, which say nothing about an output's scale
CANCELLATION = 1e-6  # the share of a tensor's magnitude that float32 leaves behind where large values cancel
SATURATION = 3e-7  # by which kernels for sigmoid and its kin are off, however small their result
KIND = "__kind__"  # with a string, marks a dict that stands for a named tuple, an enum member or an object
LOAD_FAILURE = "model.py does not load"
COPIED_ELEMENTS = 4096  # state up to this size is watched by value, and beyond it by torch's count of writes

Context = Callable[[], AbstractContextManager[Any]]


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]


# Values


def plain(value: Any) -> Any:
    """A copy of a value that holds only what `torch.load(weights_only=True)` reads."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return {KIND: "nested tensor", "items": plain(value.unbind())}
        return value.to_dense() if value.is_mkldnn else value.detach().resolve_conj().resolve_neg().clone()
    if isinstance(value, enum.Enum | _Member):
        return {KIND: "enum", "name": value.name}
    if value is None or isinstance(value, int | float | complex | str | torch.dtype | torch.device):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {KIND: "named tuple", **dict(zip(value._fields, map(plain, value), strict=True))}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.Future):
        return {KIND: "future", "value": plain(value.wait())}
    if isinstance(value, nn.Module | torch.ScriptObject) or not hasattr(value, "__dict__"):
        return {KIND: "opaque object"}
    return {KIND: "object", **plain(dict(sorted(vars(value).items())))}


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map_tensors(change, item) for item in value)
    return value


def is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: Any) -> str:
    """A value in a few characters: a tensor by its shape."""
    if isinstance(value, Tensor):
        return "x".join(map(str, value.shape)) or "scalar"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return ("({})" if isinstance(value, tuple) else "[{}]").format(", ".join(map(describe, value)))
    return repr(value)


def refreshed(call: Call, generator: torch.Generator) -> Call:
    """The call with other values of the same kind: shuffled, and shrunk a little if they are floats."""

    def refresh(tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor) or bool(((tensor == 0) | (tensor == 1)).all()):  # a mask keeps its padding
            return tensor
        values = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)
        if tensor.is_floating_point() or tensor.is_complex():
            wide = values if values.element_size() > 1 else values.float()
            values = wide * (1 - torch.rand(tensor.shape, generator=generator) / 4)
        return torch.empty_like(tensor).copy_(values)

    return Call(call.method, map_tensors(refresh, call.args))


# Comparing


@dataclass(frozen=True)
class Tolerance:
    """|got - expected| <= rtol * the magnitude of its channel, or else, given atol, <= atol + rtol * |expected|.

    By default rtol depends on the dtype.
    """

    rtol: float | None = None
    atol: float | None = None


@dataclass
class Comparison:
    """Collects the differences between plain values. Without a tolerance, every bit counts."""

    tolerance: Tolerance | None = None
    differences: list[str] = field(default_factory=list)
    # Of the element that is nearest to its bound, or furthest beyond it. Both are shares of its channel's magnitude.
    error: float = 0.0
    bound: float = 0.0

    def compare(self, got: Any, expected: Any, where: str) -> Comparison:
        if _kind(got) != _kind(expected):
            self.differences.append(f"{where} is {_kind(got)} instead of {_kind(expected)}")
        elif isinstance(expected, Tensor):
            self._tensors(got, expected, where)
        elif isinstance(expected, dict):
            if list(got) != list(expected):
                self.differences.append(f"{where} has the keys {list(got)} instead of {list(expected)}")
                return self
            for key, item in expected.items():
                self.compare(got[key], item, f"{where}.{key}" if _mark(expected) else f"{where}[{key!r}]")
        elif isinstance(expected, tuple | list):
            for index, item in enumerate(expected):
                self.compare(got[index], item, f"{where}[{index}]")
        elif isinstance(expected, float | complex):
            # A Python number has usually come out of a float32 tensor, so it gets that tolerance.
            wide = torch.float64 if isinstance(expected, float) else torch.complex128
            self._elements(torch.tensor(got, dtype=wide), torch.tensor(expected, dtype=wide), where, RTOL["float32"])
        elif got != expected:
            self.differences.append(f"{where} is {got!r} instead of {expected!r}")
        return self

    def _tensors(self, got: Tensor, expected: Tensor, where: str) -> None:
        if expected.is_quantized:
            self.compare(_quantizer(got), _quantizer(expected), f"{where}'s quantizer")
            self._elements(got.int_repr(), expected.int_repr(), where, 0.0, slack=1)
        elif expected.layout != torch.strided:
            ours, theirs = got.to_sparse_coo().coalesce(), expected.to_sparse_coo().coalesce()
            self.compare(ours.indices(), theirs.indices(), f"{where}.indices()")
            self.compare(ours.values(), theirs.values(), f"{where}.values()")
        elif expected.is_floating_point() or expected.is_complex():
            self._elements(got, expected, where, RTOL.get(dtype_name(expected.dtype.to_real()), RTOL["bfloat16"]))
        elif not expected.is_meta:
            self._elements(got, expected, where, 0.0)

    def _elements(self, got: Tensor, expected: Tensor, where: str, rtol: float, slack: int = 0) -> None:
        if expected.is_meta or torch.equal(_bytes(got), _bytes(expected)):
            return
        if expected.is_complex():
            got, expected = torch.view_as_real(got), torch.view_as_real(expected)
        ours, theirs = got.double(), expected.double()
        if expected.is_floating_point():
            # NaNs count as equal: their payload depends on the order of operands, which nothing promises.
            unequal = ((ours != theirs) | (ours.signbit() != theirs.signbit())) & ~(ours.isnan() & theirs.isnan())
            distance = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill((ours == theirs) | ~unequal, 0)
        else:
            unequal = got != expected
            distance = (ours - theirs).abs().maximum(unequal)  # large integers may round to one double
        if self.tolerance is not None and rtol and self.tolerance.rtol is not None:
            rtol = self.tolerance.rtol
        scale = magnitudes(theirs, rtol)
        if self.tolerance is None or not expected.is_floating_point():
            allowed = torch.full_like(scale, slack if self.tolerance else 0)
        elif self.tolerance.atol is None:
            allowed = rtol * scale
        else:
            allowed = self.tolerance.atol + rtol * theirs.abs().nan_to_num(0, 0)
        self._note(distance / scale, allowed / scale)
        if self.tolerance is not None:
            unequal = distance > allowed
        if unequal.any():
            worst = int(distance.masked_fill(~unequal, -1).argmax())
            index = [worst // math.prod(got.shape[axis + 1 :]) % size for axis, size in enumerate(got.shape)]
            self.differences.append(
                f"{where}{index or ''} is {got.flatten()[worst].item()!r} instead of "
                f"{expected.flatten()[worst].item()!r} ({int(unequal.sum())} of {unequal.numel()} elements differ)"
            )

    def _note(self, errors: Tensor, bounds: Tensor) -> None:
        tiny = 1e-100  # so that where nothing is allowed, the larger error counts
        worst = (errors / bounds.clamp(min=tiny)).argmax()
        error, bound = float(errors.flatten()[worst]), float(bounds.flatten()[worst])
        if error / max(bound, tiny) > self.error / max(self.bound, tiny):
            self.error, self.bound = error, float(f"{bound:.6g}")


def magnitudes(expected: Tensor, rtol: float) -> Tensor:
    """For each element, the size against which its error counts: that of the smallest channel that it lies in.

    Any axis may be the one that parts scores from pixels, so a channel is a slice along any of them.
    """
    sizes = expected.abs().nan_to_num(0, 0)
    usual = sizes.masked_fill(sizes >= SENTINEL, 0)
    whole = float(usual.max()) or 1.0
    result = torch.full_like(sizes, whole)
    for axis, count in enumerate(expected.shape):
        channels = usual.movedim(axis, 0).reshape(count, -1)
        # The fewer values a channel has, the more likely it is small by chance, and as noisy as the others.
        chance = (10.0 * count) ** (1 / channels.count_nonzero(1).clamp(min=1))
        own = channels.amax(1).clamp(min=min(whole, 1) / 10) * chance
        result = result.minimum(own.view(count, *[1] * (expected.dim() - 1 - axis)))
    rtol = max(rtol, RTOL["float32"])
    return result.maximum(sizes).clamp(min=_noise(whole, rtol, is_signed=bool((expected < 0).any())) / rtol)


def _noise(whole: float, rtol: float, *, is_signed: bool) -> float:
    """The difference that is allowed in every channel of a tensor of this magnitude."""
    if is_signed:
        return max(whole * CANCELLATION, min(SATURATION, whole / 1000))
    # It may hold probabilities. Near zero, each is off by the same share as its logit is off in all.
    return max(whole * CANCELLATION, SATURATION, min(rtol / 100, whole / 10))


def _mark(value: dict[Any, Any]) -> str | None:
    """A model's own dict may have that key too."""
    return mark if isinstance(mark := value.get(KIND), str) else None


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.layout == torch.strided else f" {value.layout}"
        return f"a {describe(value)} {dtype_name(value.dtype)}{layout} tensor"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    name = (_mark(value) or "dict") if isinstance(value, dict) else type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _quantizer(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    return tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()


def identical(first: Any, second: Any) -> bool:
    return not Comparison().compare(first, second, "").differences


# Running


@dataclass
class Observation:
    """All that a caller can see of one call, in plain values."""

    result: Any = None
    raised: str | None = None  # the exception's class and message
    written: dict[int, Any] = field(default_factory=dict)  # the arguments that the call changed, by position
    # For each tensor of the result, whether it is part of an input. None where the model's format has no views.
    views: list[bool] | None = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)  # the attributes that have changed since loading, by path
    attributes: list[str] = field(default_factory=list)  # the paths of all that the model has


class Subject:
    """A freshly loaded model, whose calls are observed."""

    def __init__(self, model: nn.Module, context: Context = nullcontext, *, has_views: bool = True) -> None:
        self.model = model.eval()
        self.has_views = has_views
        self.context = context
        self.error: Exception | None = None  # of the last call
        self._count = 0
        self._slots = {
            f"{path}.{name}" if path else name: read
            for path, module in model.named_modules(remove_duplicate=False)
            for name, read in _attributes(module)
        }
        self._paths = list(self._slots)
        self.unsaved = {  # the buffers that are no part of the `state_dict`
            f"{path}.{name}" if path else name
            for path, module in model.named_modules(remove_duplicate=False)
            for name in module._non_persistent_buffers_set
        }
        with context():
            self._initial = {path: _imprint(read()) for path, read in self._slots.items()}

    def run(self, call: Call) -> Observation:
        """Make a call. The seed depends only on how many calls have returned before it."""
        seen, self.error = Observation(attributes=self._paths), None
        args = copy.deepcopy(call.args)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), self.context():
            torch.default_generator.manual_seed(self._count)
            try:
                method = getattr(self.model, call.method)
                result = (self.model if call.method == "forward" else method)(*_typed_arguments(method, args))
            except Exception as error:
                seen.raised, self.error = error_line(error), error
            else:
                self._count += 1
                seen.result = plain(result)
                inputs = set(map(_storage, tensors(args))) - {None}
                seen.views = [_storage(tensor) in inputs for tensor in tensors(result)] if self.has_views else None
            after, before = plain(args), plain(call.args)
            seen.written = {index: arg for index, arg in enumerate(after) if not identical(arg, before[index])}
            for path, read in self._slots.items():
                if _has_changed(value := read(), self._initial[path]):
                    seen.state[path] = plain(value)
        return seen

    def attribute(self, path: str) -> Any:
        with self.context():
            return plain(self._slots[path]()) if path in self._slots else {KIND: "missing attribute"}


_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}  # the last two are an RNN's caches


def _attributes(module: nn.Module) -> Iterator[tuple[str, Callable[[], Any]]]:
    if isinstance(module, torch.jit.ScriptModule):
        script: Any = module
        names, read = list(script._concrete_type.get_attributes()), script._c.getattr
    else:
        names, read = [*vars(module), *module._parameters, *module._buffers], partial(getattr, module)
    return ((name, partial(read, name)) for name in names if name not in _BOOKKEEPING)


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


def _typed_arguments(method: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Calls are kept in plain tuples, which TorchScript takes for named ones and Python does not."""

    def typed(value: Any, hint: Any) -> Any:
        items = typing.get_args(hint)
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            return typed(value, items[0])
        if isinstance(value, tuple):
            named = hasattr(hint, "_fields")
            hints = list(typing.get_type_hints(hint).values()) if named else items
            if len(hints) == len(value):
                return hint(*map(typed, value, hints)) if named else tuple(map(typed, value, hints))
        elif isinstance(value, list) and items:
            value[:] = [typed(item, items[0]) for item in value]
        elif isinstance(value, dict) and items:
            value.update({key: typed(item, items[-1]) for key, item in value.items()})
        return value

    if not inspect.ismethod(method) or not any(isinstance(arg, tuple | list | dict) for arg in args):
        return args
    hints = typing.get_type_hints(method)
    names = inspect.signature(method).parameters
    return (*(typed(arg, hints.get(name)) for arg, name in zip(args, names, strict=False)), *args[len(names) :])


def error_line(error: BaseException) -> str:
    """An exception's class and message, without the call stacks that TorchScript puts before them."""
    text = str(error).strip()
    if "Traceback of TorchScript" not in text:
        return f"{type(error).__name__}: {' '.join(text.split())}"
    last = re.search(r"^(?:\w+\.)*(\w+: .*)", text.rpartition("<--- HERE")[2], re.MULTILINE | re.DOTALL)
    return " ".join((last[1] if last else text.splitlines()[-1]).split())


Recording = list[tuple[Call, Observation]]


class Session:
    """Records calls on a model that may reject some of them."""

    def __init__(self, load: Callable[[], Subject]) -> None:
        self.recording: Recording = []
        self._load = load
        self._subject = load()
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
        """The kept calls. If a rejected one left a mark on the state, they are made again without it."""
        del self._subject
        return replay(self._load(), self.recording) if self._spoiled else self.recording


def replay(subject: Subject, recording: Recording) -> Recording:
    return [(call, subject.run(call)) for call, _ in recording]


def judge(subject: Subject, recording: Recording, tolerance: Tolerance | None) -> Comparison:
    """Make the recorded calls, up to the first at which the model does something else."""
    comparison = Comparison(tolerance)
    for number, (call, expected) in enumerate(recording, 1):
        got = subject.run(call)
        if got.raised is None and expected.raised is None:
            comparison.compare(got.result, expected.result, "result")
            if not comparison.differences and expected.views not in (None, got.views):
                comparison.differences.append("the result shares memory with an input on one side only")
        elif not (got.raised and expected.raised and got.raised.endswith(expected.raised.partition(": ")[2])):
            ours, theirs = (f"raises {seen.raised}" if seen.raised else "returns" for seen in (got, expected))
            comparison.differences.append(f"the model {ours}, where the source {theirs}")
        for index in sorted({*got.written, *expected.written}):
            ours, theirs = (seen.written.get(index, plain(call.args[index])) for seen in (got, expected))
            comparison.compare(ours, theirs, f"after the call, argument {index + 1}")
        for path, value in expected.state.items():
            comparison.compare(subject.attribute(path), value, f"after the call, self.{path}")
        for path in sorted(got.state.keys() - expected.state.keys()):
            # A trace may write to a constant of its graph, which is no attribute there. Later results show that.
            if path in expected.attributes or path not in subject.unsaved:
                comparison.differences.append(f"the model changes self.{path}, and the source does not")
        if comparison.differences:
            place = f"call {number}, {call.method}{describe(call.args)}"
            comparison.differences = [f"{place}: {difference}" for difference in comparison.differences]
            break
    return comparison


# Loading


def load_model(folder: Path) -> nn.Module:
    """Run model.py, without leaving a cache in its folder."""
    path = folder.resolve() / "model.py"
    sys.modules["unjit_model"] = module = types.ModuleType("unjit_model")
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # its owner may have split it into several files
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    with torch.random.fork_rng(devices=[]):
        model: nn.Module = module.load()
    return model


def judge_folder(
    folder: Path, recording: Recording, tolerance: Tolerance | None, watch: Context = nullcontext
) -> Comparison:
    try:
        subject = Subject(load_model(folder), watch)
    except Exception as error:
        return Comparison(tolerance, [f"{LOAD_FAILURE}: {error_line(error)}"])
    return judge(subject, recording, tolerance)


def load_library(library: str) -> None:
    """Register custom ops, from a shared library's path or a module's name."""
    if Path(library).is_file():
        torch.ops.load_library(library)
    else:
        importlib.import_module(library)


class _Member(NamedTuple):
    name: str


class _StandIn(type):
    """The Python class for a class or an enum that exists only in a TorchScript file."""

    def __getattr__(cls, name: str) -> _Member:
        return _Member(name)


_OTHER_DEVICE = re.compile(rb'torch\.device\("(?:cuda|mps|xpu|hip|xla)(?::\d+)?"\)|torch\.cuda\(')


class Script:
    """A TorchScript file, loaded for the CPU whatever device it was saved on."""

    def __init__(self, path: Path) -> None:
        self.unit = torch._C.CompilationUnit()
        load: Any = torch._C.import_ir_module  # what `torch.jit.load` calls, but that drops the unit
        with tempfile.TemporaryDirectory() as folder:
            path = _moved_to_cpu(path, Path(folder, "model.pt"))
            loaded = load(self.unit, bytes(path), torch.device("cpu"), {}, False)
        self.module: torch.jit.ScriptModule = torch.jit._recursive.wrap_cpp_module(loaded).eval()

    @contextmanager
    def running(self, executor: str = "plain") -> Iterator[None]:
        """Choose the executor, and let the file's own objects and enums cross into Python."""
        state: Any = torch.jit._state
        before = state._python_cu, state._get_python_class
        state._python_cu, state._get_python_class = self.unit, lambda name: _StandIn(name, (), {})
        try:
            with torch.jit.optimized_execution(executor != "plain"):
                yield
        finally:
            state._python_cu, state._get_python_class = before

    def subject(self, executor: str) -> Subject:
        return Subject(self.module, partial(self.running, executor))


def _moved_to_cpu(path: Path, scratch: Path) -> Path:
    """The file, or a copy of it at `scratch` if its code names an accelerator."""

    def on_cpu(match: re.Match[bytes]) -> bytes:  # as long as before, since the debug records hold offsets
        if _enclosing_call(match.string[match.string.rfind(b"\n", 0, match.start()) + 1 : match.start()]) in (
            b"eq",
            b"ne",
        ):
            return match[0]  # the code asks where it runs
        return (b"torch.cpu(" if match[0].endswith(b"(") else b'torch.device("cpu")').ljust(len(match[0]))

    with zipfile.ZipFile(path) as archive:
        code = {name: archive.read(name) for name in archive.namelist() if re.fullmatch(r"[^/]*/code/.*\.py", name)}
        if not any(map(_OTHER_DEVICE.search, code.values())):
            return path
        with zipfile.ZipFile(scratch, "w") as moved:
            for name in archive.namelist():
                if name in code:
                    moved.writestr(name, _OTHER_DEVICE.sub(on_cpu, code[name]))
                else:
                    with archive.open(name) as old, moved.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
    return scratch


def _enclosing_call(start_of_line: bytes) -> bytes | None:
    """The function whose arguments are open where the text ends."""
    open_calls: list[bytes] = []
    for name, bracket in re.findall(rb"(\w*)([()])", start_of_line):
        open_calls = [*open_calls, name] if bracket == b"(" else open_calls[:-1]
    return open_calls[-1] if open_calls else None


class OnnxModel(nn.Module):
    """An ONNX file that takes and gives torch's tensors.

    onnxruntime runs it, with its own rewrites switched off. Where that lacks the opset, a kernel or a way to
    take the types, ONNX's reference evaluator does.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which onnxruntime reads as it starts
        import onnx
        import onnxruntime

        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = {info.name: copy.deepcopy(info.type) for info in graph.input if info.name not in stored}
        self.numpy_type = onnx.helper.tensor_dtype_to_np_dtype
        elements = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)} - {0}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # its errors arrive as exceptions
        self.executor = "onnxruntime"
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception:  # it has no one class for its refusals
            self.session = None
        if self.session is None or any(self.numpy_type(element).isbuiltin != 1 for element in elements):
            from onnx.reference import ReferenceEvaluator

            self.executor, self.session = "onnx.reference", ReferenceEvaluator(onnx.load(path, format="protobuf"))

    def forward(self, *args: Any) -> Any:
        named = zip(self.inputs.items(), args, strict=True)
        results = self.session.run(None, {name: self._to_numpy(arg, type, name) for (name, type), arg in named})
        return self._from_numpy(results[0]) if len(results) == 1 else tuple(map(self._from_numpy, results))

    def _to_numpy(self, value: Any, type: Any, name: str) -> Any:
        if type.HasField("optional_type"):
            return None if value is None else self._to_numpy(value, type.optional_type.elem_type, name)
        if type.HasField("sequence_type"):
            return [self._to_numpy(item, type.sequence_type.elem_type, name) for item in value]
        wanted = self.numpy_type(type.tensor_type.elem_type)
        dtype = self._torch_type(wanted)
        if not isinstance(value, Tensor) or value.dtype != dtype:
            raise TypeError(f"{name} is {_kind(value)}, and the model takes a {dtype_name(dtype)} tensor")
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in type.tensor_type.shape.dim]
        fits = len(sizes) == value.dim() and all(s < 0 or s == own for s, own in zip(sizes, value.shape, strict=True))
        if type.tensor_type.HasField("shape") and not fits:
            shape = "x".join("?" if size < 0 else str(size) for size in sizes) or "scalar"
            raise ValueError(f"{name} is {describe(value)}, and the model takes {shape}")
        return (value if wanted.isbuiltin == 1 else value.float()).numpy().astype(wanted, order="C")

    def _from_numpy(self, value: Any) -> Any:
        if value is None or isinstance(value, list):
            return value and list(map(self._from_numpy, value))
        array = value.__array__()
        return torch.from_numpy(array.copy() if array.dtype.isbuiltin == 1 else array.astype("float32")).to(
            self._torch_type(array.dtype)
        )

    @staticmethod
    def _torch_type(dtype: Any) -> torch.dtype:
        """Numbers of less than a byte take one each."""
        return getattr(torch, re.sub(r"int[24]$", "int8", dtype.name).replace("float4_e2m1fn", "float8_e4m3fn"))

    def subject(self) -> Subject:
        return Subject(self, has_views=False)


@dataclass
class Reference:
    """The contents of reference.pt."""

    recording: Recording
    exact: bool  # whether the model promises the source's every bit
    libraries: list[str]  # that the source needs for its custom ops

    def save(self, path: Path) -> None:
        calls = [{**call._asdict(), **vars(seen)} for call, seen in self.recording]
        with path.open("wb") as file:
            torch.save({"format": FORMAT, "calls": calls, "exact": self.exact, "libraries": self.libraries}, file)

    @classmethod
    def read(cls, path: Path) -> Reference:
        data = torch.load(path, weights_only=True)
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']}, and this check reads format {FORMAT}")
        recording = [(Call(row.pop("method"), row.pop("args")), Observation(**row)) for row in data["calls"]]
        return cls(recording, data["exact"], data["libraries"])

    def allowance(self, asked: Tolerance) -> Tolerance | None:
        """What a check against the source allows: nothing, unless the model is inexact or a bound is given."""
        return None if self.exact and asked == Tolerance() else asked

    def record_afresh(self, load: Callable[[], Subject]) -> Recording:
        """Make each recorded call with new values, or as it was if the source rejects those."""
        session, generator = Session(load), torch.Generator()
        generator.seed()
        for call, seen in self.recording:
            if seen.raised is None:
                session.attempt([refreshed(call, generator), call])
            elif (again := session.make(call)).raised:
                session.keep(call, again)
        return session.finish()


# The command


def _check(folder: Path, source: Path | None, tolerance: Tolerance) -> tuple[Comparison, str]:
    reference = Reference.read(folder / "reference.pt")
    if not reference.recording:
        raise ValueError("no calls were recorded; give some to: unjit check DIR SOURCE --input SHAPE")
    if source is None:
        return judge_folder(folder, reference.recording, tolerance), "the recorded results"
    for library in reference.libraries:
        load_library(library)
    with source.open("rb") as file:
        is_onnx = file.read(1) == b"\x08"  # the number of its first field; TorchScript is a zip archive
    recording = reference.record_afresh(
        lambda: OnnxModel(source).subject() if is_onnx else Script(source).subject("plain")
    )
    if not recording:
        raise ValueError(f"{source} rejects all the recorded calls")
    allowed = reference.allowance(tolerance)
    comparison = judge_folder(folder, recording, allowed)
    if comparison.differences and not is_onnx:
        recording = replay(Script(source).subject("optimising"), recording)
        if not (second := judge_folder(folder, recording, allowed)).differences:
            return second, f"{source} under TorchScript's optimising executor"
    return comparison, str(source)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", type=Path, help="the TorchScript or ONNX file")
    parser.add_argument("--rtol", type=float, help="relative tolerance (default: by dtype)")
    parser.add_argument("--atol", type=float, help="absolute tolerance (default: by the magnitude of each channel)")
    args = parser.parse_args(argv)
    if not all(0 <= (bound or 0) < math.inf for bound in (args.rtol, args.atol)):
        parser.error("a tolerance must be a finite number, 0 or more")
    try:
        with warnings.catch_warnings(action="ignore"):
            comparison, against = _check(Path(__file__).parent, args.source, Tolerance(args.rtol, args.atol))
    except Exception as error:
        print(f"error: the check could not be made: {error_line(error)}", file=sys.stderr)
        return 2
    if comparison.differences:
        print(f"model.py differs from {against}", *comparison.differences[:10], sep="\n  ")
        return 1
    closeness = f"error {comparison.error:.1e} of a channel's magnitude, where {comparison.bound:.1e} is allowed"
    closeness = closeness if comparison.error else "no error"
    print(f"model.py agrees with {against}: {closeness if comparison.tolerance else 'identical, bit for bit'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
