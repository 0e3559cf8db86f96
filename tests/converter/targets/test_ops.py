"""Every family of ops in the real runtimes: verified on ordinary values, then given values that it never saw.

Each case must give torch's result or reject the call. What a port says that it does not take is not given to it.
"""

import itertools
import math
import re

import pytest
import torch

from tests.converter.targets.devices import DEVICE, in_float32
from tests.converter.targets.families import FAMILIES, rand
from tests.converter.targets.together import Together
from unjit.converter.targets.writer import Writer
from unjit.converter.verify.comparison import Comparison, Tolerance
from unjit.passes.small.evaluate import FUNCTIONS
from unjit.passes.small.expansions import EXPANSIONS

ELEMENTWISE = ("functions", "pairs", "integers")
FLOATS = {
    "exact multiples": [1, 2, -2, 3, 6, -7, 21, 49, 98, -147, 0.5, 1.5, -2.5, 0.7, 1.4, 0.1],
    "zeros": [0, 0, 0, 0, -0.0, 1, -1, 2],
    "nothing but zeros": [0],
    "small": [1e-3, -2e-5, 3e-8, -4e-12, 0.02, -0.04],
    "wide": [20, -30, 88, -95, 200, -500, 4e4, -3e5, 1],
    "large": [3e6, -5e7, 2**31, -(2**32) - 512, 7e10, -3e12, 1],
    "minus infinity": [-math.inf, -math.inf, -math.inf, 0, 1.5],
    "infinities": [math.inf, -math.inf, 0, 1, -2],
    "NaN": [math.nan, math.inf, 0, 1, -2],
}
HUGE = [3e19, -7e24, 2e30, -1e30, 1e-20, -1e-30, 1]  # whose squares overflow, in torch's own layers too
INTEGERS = [
    [1, 2, -2, 3, 6, -7, 49, 98, -147, 64, 128],
    [0, 1, -1, 255, 256, -129],
    [2049, -4097, 32768, 46341, 70001, 1],
    [2**22 + 1, -(2**23) + 1, 3, -49],
    [2**24, 2**24 - 1, -(2**24), 1, 3],
    [2**24 + 1, 2**29 + 3, -(2**29) - 1, 7],
    [2**31 - 1, -(2**31) + 1, 1, -1],
    [2**31, 2**53 + 1, -(2**62), 3],
]


def built(family):
    cases = FAMILIES[family]()
    inputs = {name: [rand(*x) if isinstance(x, tuple) else x for x in case[1:]] for name, case in cases.items()}
    return Together({name: case[0] for name, case in cases.items()}, inputs).eval(), inputs


def drawn(example, port, floats, integers):
    if example.dtype == torch.bool:
        return torch.rand(example.shape) < 0.3
    pool = torch.tensor(floats if example.is_floating_point() else integers, dtype=example.dtype)
    x = pool[torch.randint(len(pool), example.shape)]
    taken = {"finite": x.isfinite(), "finite or -inf": x < math.inf, "free of NaN": ~x.isnan(), None: x == x}
    if port.range:
        return x.clamp(*port.range)
    return x.where(taken[port.values], 1) if port.values else x


def nudged(x, family):
    """In its last digits. A Winograd convolution has no more digits than the largest value of a tile leaves it."""
    if not x.is_floating_point():
        return x
    size = x.nan_to_num(0, 0, 0).abs()
    return x + 1e-6 * torch.randn(x.shape) * (size.max() if family == "convolutions" else size)


@torch.no_grad()
def differences(case, inputs, got, family, is_coarse):
    try:
        expected = case(*inputs)
    except (RuntimeError, IndexError) as error:
        return [f"torch raises {error}"]
    if family not in ELEMENTWISE:
        if Comparison(Tolerance(2e-5)).compare(case(*(nudged(x, family) for x in inputs)), expected, "").differences:
            return []  # the last digits of the inputs decide the result, so no two kernels agree
        return Comparison(Tolerance(1e-3 if is_coarse else None)).compare(tuple(got), expected, "").differences
    found, (rtol, atol) = [], (1e-3, 1e-4) if is_coarse else (1e-4, 2e-6)
    for ours, theirs in zip(got, expected, strict=True):
        is_close = ours.isclose(theirs, rtol, atol, equal_nan=True) if ours.is_floating_point() else ours == theirs
        places = (~is_close).flatten().nonzero().flatten()[:3]
        given = [[x.flatten()[at].item() for x in inputs] if ours.shape == inputs[0].shape else "" for at in places]
        found += [
            f"{own} gives {ours.flatten()[at]}, not {theirs.flatten()[at]}"
            for own, at in zip(given, places, strict=True)
        ]
    return found


@pytest.mark.device
@pytest.mark.parametrize("family", FAMILIES)
def test_the_family_gives_torchs_results_or_rejects_the_call(exported, delivered, target, family):
    model, examples = built(family)
    result = exported(target, model, model.flat(examples), static=True)
    assert result.status == "verified", "\n".join(result.problems)
    assert all(port.range[1] >= 2**14 for port in result.inputs if port.range and family != "shapes")

    pools = [*FLOATS.values(), *[HUGE] * (family == "functions")]
    calls = []
    for floats, integers in zip(pools, itertools.cycle(INTEGERS)):
        ports = iter(result.inputs)
        if target == "onnx":  # which rejects a bad index or a division by zero by failing, for all cases at once
            integers = [0, 1, 2, 3] if family == "shapes" else [number for number in integers if number]
        calls.append({name: [drawn(x, next(ports), floats, integers) for x in own] for name, own in examples.items()})
    options = ["alarms", *in_float32(target)]
    answers = delivered(target, *(model.flat(call).values() for call in calls), options=options)

    wrong = []
    for number, (call, answer) in enumerate(zip(calls, answers, strict=True)):
        assert not isinstance(answer, str), answer
        raised = itertools.compress(result.alarm.alarms, answer.pop()) if result.alarm else []
        rejected, outputs = {re.search(r"in case_(\w+)", alarm)[1] for alarm in raised}, iter(answer)
        if not number and family != "shapes":  # nothing is odd about these, except as indices
            assert rejected <= {"hashed"}
        for name, inputs in call.items():
            got = [next(outputs) for _ in model.case(name)(*examples[name])]
            if name not in rejected:
                found = differences(model.case(name), inputs, got, family, target in DEVICE.coarse)
                wrong += [f"call {number}, {name}: {difference}" for difference in found[:2]]
    assert not wrong, "\n".join(wrong)


def test_the_families_reach_every_op_of_the_small_set(exported, monkeypatch):
    reached, write = set(), Writer._write
    monkeypatch.setattr(Writer, "_write", lambda writer, node: reached.add(node.op) or write(writer, node))
    for family in FAMILIES:
        model, examples = built(family)
        assert exported("ncnn", model, model.flat(examples), verify=False)
    # test_free_sizes.py has the first, test_quantized.py the second, and test_counts.py the third.
    elsewhere = {"number", "arange", "ones", "dimension"} | {"quantize", "int_repr", "integer rows"}
    elsewhere |= {"survivors", "any top_k"} | {
        "bounded",
        "spread",
    }  # the last two are gone before an edge writer starts
    assert {*FUNCTIONS, *EXPANSIONS} - reached == elsewhere
