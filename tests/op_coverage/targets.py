"""The share of PyTorch's op database that each target takes: python -m tests.op_coverage.targets [PATTERN]"""

import argparse
import gc
import os
import re
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import unjit
from tests.op_coverage import functions
from tests.op_coverage.measure import outcomes
from tests.op_coverage.trial import copied, observe, reloaded
from unjit.converter.targets.interface import Ran, RuntimeFailure, named
from unjit.converter.targets.running.runtime import ChildRuntime

TARGETS = ("onnx", "ncnn", "mnn", "litert", "paddle-lite")
STATUSES = {"verified": "verified", "unsupported": "refused", "failed": "caught by verification"}
_in_a_child = ChildRuntime.run


def _run_here(runtime, folder, calls):
    """A worker may crash as well as a child, and has the runtimes imported."""
    if runtime.python() != sys.executable:
        return _in_a_child(runtime, folder, calls)
    try:
        model = runpy.run_path(str(folder / runtime.script))["load"](1, **dict.fromkeys(runtime.options, True))
        return Ran([[torch.from_numpy(np.array(y)) for y in model(*(x.numpy() for x in call))] for call in calls], 0)
    except Exception as error:
        raise RuntimeFailure(str(error)) from None


def run(info, targets):
    """Each target's status on the entry's first call. Nothing if that is no function of tensors in TorchScript."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the runtimes' greetings
    try:
        call = next(call for call in functions.calls_of(info) if call.function is info.op)
        script, args = functions.traced([(call, "")]), functions.arguments_of([call])
        if not args or not observe(reloaded(script), args)[0]:
            return {}
    except Exception:
        return {}
    with tempfile.TemporaryDirectory() as place:
        script.save(source := Path(place, "op.pt"))
        try:
            conversion = unjit.convert(source, Path(place, "op"), examples=[copied(args)], to=targets, static=True)
        except unjit.TargetError as error:
            conversion = error.conversion
        except unjit.UnjitError:
            return dict.fromkeys(targets, "unsupported")
    return {result.name: result.status for result in conversion.targets}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="take the entries whose name matches")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for name in TARGETS:
        named(name).runtime.require()
    ChildRuntime.run = _run_here
    torch.set_num_threads(1)
    gc.freeze()
    trials = {(info.full_name, TARGETS): (run, info) for info in op_db if re.search(options.pattern, info.full_name)}
    results = {
        entry: found if isinstance(found, dict) else dict.fromkeys(TARGETS, found.detail)
        for (entry, _), found in outcomes(trials, options.jobs)
        if found
    }
    print(f"{len(results)} of {len(trials)} entries are functions of tensors that TorchScript runs\n")
    print(f"| target | share | {' | '.join(STATUSES.values())} |\n|---|--:|--:|--:|--:|")
    for name in TARGETS:
        counts = Counter(found[name] for found in results.values())
        print(f"| {name} | {counts['verified'] / len(results):.0%} |", *(f"{counts[each]} |" for each in STATUSES))
    odd = [(entry, *item) for entry, found in sorted(results.items()) for item in found.items()]
    odd = [each for each in odd if each[2] not in ("verified", "unsupported")]
    for each in odd:
        print("{} in {}: {}".format(*each))
    return int(any(status not in STATUSES for *_, status in odd))


if __name__ == "__main__":
    sys.exit(main())
