"""Measure unjit on PyTorch's own databases of ops and layers: python -m tests.op_coverage.measure [PATTERN]"""

import argparse
import gc
import multiprocessing
import os
import random
import re
import sys
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from tests.op_coverage import functions, layers
from tests.op_coverage.trial import Outcome

AGREEING, PLAINLY_SPELLED = 0.98, 0.95
FORMS = ("traced", "scripted")
# By (entry, form): what runs it, and its record in the database.
TRIALS = {
    **{(info.full_name, form): (functions.run, info) for info in op_db for form in FORMS},
    **{
        (info.name, f"{form} {place}"): (layers.run, info)
        for info in module_db
        for form in FORMS
        for place in ("child", "root")
    },
}


def _work(trials, keys, pipe):
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # torch's C++ warnings
    for key in keys:
        run, info = trials[key]
        pipe.send(run(info, key[1]))


def outcomes(trials, jobs):
    """Trials run in forked workers, and one that kills its worker counts as failed."""
    context = multiprocessing.get_context("fork")
    pending = {}

    def start(share):
        if share:
            ours, theirs = context.Pipe(duplex=False)
            context.Process(target=_work, args=(trials, share, theirs), daemon=True).start()
            theirs.close()
            pending[ours] = share

    for job in range(jobs):
        start(list(trials)[job::jobs])
    while pending:
        for pipe in wait(list(pending)):
            key, *others = pending.pop(pipe)
            try:
                yield key, pipe.recv()
                if others:
                    pending[pipe] = others
            except EOFError:
                yield key, Outcome("fails", "the process died")
                start(others)


def report(results):
    """Print the figures and what is left. Returns whether they meet the bar. An entry counts by its worst form."""
    usable = {key: outcome for key, outcome in results.items() if outcome.status != "unusable"}
    entries = {entry for entry, _ in usable}
    failing = {entry for (entry, _), outcome in usable.items() if outcome.status != "agrees"}
    raw = {entry for (entry, _), outcome in usable.items() if outcome.raw_ops} | failing
    statuses = Counter(outcome.status for outcome in usable.values())
    agreeing, plain = (1 - len(left) / len(entries) for left in (failing, raw))
    print(f"torch {torch.__version__}: {len({entry for entry, _ in results})} entries")
    print(f"{len(entries)} survive saving and reloading, in {len(usable)} forms: {dict(statuses)}")
    print(f"{len(entries) - len(failing)} agree in every form ({agreeing:.1%})")
    print(f"{len(entries) - len(raw)} also do without torch.ops ({plain:.1%})")
    print("Beyond TorchScript:", ", ".join(sorted({entry for entry, _ in results} - entries)) or "none")
    for (entry, form), outcome in sorted(usable.items()):
        if outcome.status != "agrees" or outcome.raw_ops:
            print(f"  {entry} ({form}) {outcome.status}: {outcome.detail or 'torch.ops ' + ' '.join(outcome.raw_ops)}")
    return agreeing >= AGREEING and plain >= PLAINLY_SPELLED and not statuses["differs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="take the entries whose name matches")
    parser.add_argument("--sample", type=int, help="take this many trials, drawn with a fixed seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="write each generated model.py into this folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks both databases
    keys = [key for key in TRIALS if re.search(options.pattern, key[0])]
    if options.sample:
        keys = random.Random(0).sample(keys, options.sample)
    results = {}
    for key, outcome in outcomes({key: TRIALS[key] for key in keys}, options.jobs):
        results[key] = outcome
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            (options.keep / f"{' '.join(key)}.py").write_text(f"# {outcome.status} {outcome.detail}\n{outcome.code}")
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
