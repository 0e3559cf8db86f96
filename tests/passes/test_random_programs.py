"""Random straight-line programs of views, copies, casts and writes, through a whole level.

UNJIT_PROGRAMS=5000 makes it a long run.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F

TABLE = torch.tensor([1.0, -2.0, 3.0]).view(3, 1, 1)
STEPS = [
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.to(torch.float32),
    lambda a, b: a.double().float(),
    lambda a, b: a * 1,
    lambda a, b: a.mT,
    lambda a, b: a.transpose(0, 1),
    lambda a, b: a.movedim(1, -1),
    lambda a, b: a[..., 1:],
    lambda a, b: a[:],
    lambda a, b: a[0],
    lambda a, b: a[None],
    lambda a, b: a.squeeze(0),
    lambda a, b: a.unsqueeze(-1).squeeze(-1),
    lambda a, b: a.flatten(1),
    lambda a, b: a.reshape(a.size(0), -1),
    lambda a, b: a.view(-1),
    lambda a, b: a.reshape(-1, b.size(-1)),
    lambda a, b: F.pad(a, (1, 1)),
    lambda a, b: F.pad(a, (-1, 0)),
    lambda a, b: F.pad(a, (-1, -1)),
    lambda a, b: F.dropout(a, training=False),
    lambda a, b: F.dropout(a, training=True),
    lambda a, b: a.relu(),
    lambda a, b: a.sigmoid(),
    lambda a, b: a * a.sigmoid(),
    lambda a, b: a.softmax(-1),
    lambda a, b: a.sum(-1, keepdim=True),
    lambda a, b: a + b,
    lambda a, b: a * 0.5,
    lambda a, b: a * (TABLE * 2),
    lambda a, b: a.relu_(),
    lambda a, b: a.add_(1),
    lambda a, b: a.mul_(b.mean()),
]


def program_of(seed, examples):
    """A function whose every step runs on all the examples."""
    chooser, plan = random.Random(seed), []

    def run(x, plan):
        values = [x]
        for step, first, second in plan:
            values.append(STEPS[step](values[first], values[second]))
        return values

    for _ in range(chooser.randint(3, 12)):
        recent = max(len(plan) - chooser.choice([0, 0, 0, 1, 2, 5]), 0)
        step = chooser.randrange(len(STEPS)), recent, chooser.randint(0, len(plan))
        step = chooser.choice(plan) if plan and chooser.random() < 0.15 else step
        with contextlib.suppress(RuntimeError, IndexError):
            for x in examples:
                run(x.clone(), [*plan, step])
            plan.append(step)
    returned = [len(plan), *chooser.sample(range(len(plan) + 1), min(chooser.choice([0, 0, 1, 2]), len(plan)))]
    return lambda x: tuple(values[index] for values in [run(x, plan)] for index in returned)


@pytest.mark.parametrize("level", ["exact", "fast"])
def test_values_writes_and_sharing_stay(rewrite, level):
    examples = torch.randn(1, 3, 6, 7), torch.randn(2, 3, 9, 5).contiguous(memory_format=torch.channels_last)
    changed = 0
    for seed in range(int(os.environ.get("UNJIT_PROGRAMS", "120"))):
        try:
            changed += bool(rewrite(level, program_of(seed, examples), *examples).changed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert changed > 30
