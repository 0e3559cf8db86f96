"""An entry of `module_db`, traced or scripted: its samples as the children of one module, and one as the root."""

import random
from contextlib import suppress
from itertools import count, islice

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.op_coverage.functions import Call, define, form_of
from tests.op_coverage.trial import Outcome, copied, observe, reloaded, trial

SAMPLES = {torch.float32: 8, torch.float64: 1}
LARGE_SAMPLES = 3  # of a layer that has children


def calls_of(info):
    torch.manual_seed(0)
    random.seed(0)
    for dtype, most in SAMPLES.items():
        samples = list(info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=False))
        random.Random(0).shuffle(samples)
        forms = {}
        for sample in samples:
            made, given = sample.constructor_input, sample.forward_input
            forms.setdefault(form_of((made.args, [*made.kwargs.items()], given.args, [*given.kwargs.items()])), sample)
        for index, sample in enumerate(islice(forms.values(), most)):
            made, given = sample.constructor_input, sample.forward_input
            layer = info.module_cls(*made.args, **made.kwargs).to(dtype).eval()
            if index >= LARGE_SAMPLES and list(layer.children()):
                break
            call = Call(layer, [], given.args, given.kwargs)
            call.run(copied(call.tensors))  # a lazy layer takes its final form
            yield call


class Parent(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        for index, call in enumerate(calls):
            self.add_module(f"layer{index}", call.function)

    def forward(self, *tensors):
        tensors = iter(tensors)
        results = [call.run(list(islice(tensors, len(call.tensors)))) for call in self.calls]
        return tuple(leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor))


def as_children(calls, form):
    args = copied(tuple(tensor for call in calls for tensor in call.tensors))
    if form == "traced":
        return torch.jit.trace(Parent(calls).eval(), copied(args), check_trace=False), args, "forward"
    numbers = count()
    results = [call.text(f"self.layer{index}", numbers) for index, call in enumerate(calls)]
    children = {f"layer{index}": call.function for index, call in enumerate(calls)}
    return define(results, next(numbers), children), args, "forward"


def as_root(calls, form):
    (call,) = calls
    script = torch.jit.trace(call.function, copied(call.args), check_trace=False) if form == "traced" else None
    script = script or torch.jit.script(call.function)
    return script, call.args, "forward" if script._c._has_method("forward") else "forward__0"


def _surviving(make, calls, form):
    with suppress(Exception):
        script, args, method = make(calls, form)
        observe(getattr(reloaded(script), method), args)
        return script, args, method
    return None


def run(info, form):
    form, _, place = form.partition(" ")
    calls = list(calls_of(info))
    if place == "root":
        made = next(filter(None, (_surviving(as_root, [call], form) for call in calls)), None)
    elif not (made := _surviving(as_children, calls, form)):
        calls = [call for call in calls if _surviving(as_children, [call], form)]
        made = calls and _surviving(as_children, calls, form)
    return trial(*made) if made else Outcome("unusable")
