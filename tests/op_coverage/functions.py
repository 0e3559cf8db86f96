"""An entry of `op_db` as one traced and one scripted module, each of which makes many calls of the op."""

import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.op_coverage.trial import Outcome, copied, difference, observe, reloaded, trial

# How many samples are taken of each dtype. An op without float32 gets that many of its first dtype.
SAMPLES = {torch.float32: 12, torch.int64: 2, torch.bool: 1, torch.float64: 1, torch.bfloat16: 1, torch.complex64: 1}
OTHER_VARIANTS = 3  # samples that are also run as a method and in place
UNINITIALISED = ("empty", "new_empty", "resize_")


@dataclass
class Call:
    function: object
    names: list[str]  # what a script might call it; `.` marks a method and `@` a property
    args: tuple
    kwargs: dict

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def run(self, tensors):
        tensors = iter(tensors)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(tensors), (self.args, self.kwargs))
        return self.function(*args, **kwargs)

    def text(self, name, numbers):
        args = [_text(arg, numbers) for arg in self.args]
        args += [f"{key}={_text(arg, numbers)}" for key, arg in self.kwargs.items()]
        if name.startswith("@"):
            return f"{args[0]}.{name[1:]}"
        owner = args.pop(0) if name.startswith(".") else ""
        return f"{owner}{name}({', '.join(args)})"


def _text(value, numbers):
    match value:
        case torch.Tensor():
            return f"x{next(numbers)}"
        case list() | torch.Size():
            return f"[{', '.join(_text(item, numbers) for item in value)}]"
        case tuple():
            return f"({''.join(_text(item, numbers) + ', ' for item in value)})"
        case torch.device():
            return f"torch.device('{value}')"
        case float() if value - value != 0:
            return f"float('{value}')"
    return repr(value)


def form_of(value):
    """Samples of one form take the same way through unjit."""
    if isinstance(value, (list, tuple)):
        return tuple(map(form_of, value))
    return value if isinstance(value, (str, bool)) or (type(value) is int and value in (0, 1)) else type(value)


def _varied(samples, most):
    """Samples of different forms first."""
    forms = {}
    samples = list(islice(samples, 200))
    random.Random(0).shuffle(samples)
    for sample in samples:
        form = form_of((sample.input, sample.args, tuple(sample.kwargs.items())))
        forms.setdefault(form, []).append(sample)
    ranked = [(rank, sample) for alike in forms.values() for rank, sample in enumerate(alike[:3])]
    return [sample for _, sample in sorted(ranked, key=lambda pair: pair[0])][:most]


def calls_of(info):
    torch.manual_seed(0)
    random.seed(0)
    dtypes = [dtype for dtype in SAMPLES if dtype in info.supported_dtypes("cpu")]
    short = info.name.rpartition(".")[2]
    variants = [
        (info.op, [f"torch.{info.name}", f".{short}", f"@{short}"]),
        (info.method_variant, [f".{short}"]),
        (info.inplace_variant, [f".{short}_"]),
    ]
    for dtype in dtypes:
        is_main = dtype is dtypes[0]
        samples = _varied(
            info.sample_inputs_func(info, "cpu", dtype, False), SAMPLES[torch.float32 if is_main else dtype]
        )
        for index, sample in enumerate(samples):
            for function, names in variants if is_main and index < OTHER_VARIANTS else variants[:1]:
                if callable(function):
                    yield Call(function, names, (sample.input, *sample.args), sample.kwargs)


class Calls(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, *tensors):
        tensors = iter(tensors)
        results = [call.run(list(islice(tensors, len(call.tensors)))) for call in self.calls]
        return tuple(leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor))


def arguments_of(calls):
    return copied(tuple(tensor for call in calls for tensor in call.tensors))


def traced(calls):
    return torch.jit.trace(Calls([call for call, _ in calls]), arguments_of(c for c, _ in calls), check_trace=False)


def _script(calls):
    numbers = count()
    return define([call.text(name, numbers) for call, name in calls], next(numbers), {})


def define(results, arguments, children):
    """A scripted module whose `forward` takes the tensors x0, x1 and so on, and returns these expressions."""
    module = type("Calls", (torch.nn.Module,), {})()
    for name, child in children.items():
        module.add_module(name, child)
    script = torch.jit.script(module.eval())
    parameters = "".join(f", x{number}" for number in range(arguments))
    script.define(f"def forward(self{parameters}):\n  return ({', '.join(results)},)\n")
    return script


def _survives(make, calls, values):
    """Whether TorchScript can save and reload these calls, and gives some result for them, the same each time."""
    with suppress(Exception):
        source, args = reloaded(make(calls)), arguments_of(call for call, _ in calls)
        first = observe(source, args)
        return bool(first[0]) and not difference(observe(source, args), first, values)
    return False


def run(info, form):
    values = not info.name.startswith(UNINITIALISED)
    make = traced if form == "traced" else _script
    every = list(calls_of(info))
    calls = [(call, call.names[0]) for call in every]
    if not _survives(make, calls, values):
        named = ([(call, name) for name in call.names[: 1 if form == "traced" else None]] for call in every)
        calls = list(filter(None, (next((c for c in ways if _survives(make, [c], values)), None) for ways in named)))
    if not calls:
        return Outcome("unusable")
    return trial(make(calls), arguments_of(call for call, _ in calls), values=values)
