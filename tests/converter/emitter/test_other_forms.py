"""Random programs, converted at one rank and dtype and run at others. UNJIT_FORMS=3000 makes it a long run."""

import contextlib
import io
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F  # noqa: F401 (the steps name it)
from torch import nn

from tests.op_coverage.trial import difference, observe
from tests.passes.reading import program_of
from unjit.converter.emitter import emit
from unjit.passes.pipeline import optimize

STEPS = """
    a.float() ; a.double().float() ; a.long() ; a.to(b.dtype) ; a.type_as(b) ; a.clone() ; a.contiguous()
    a * 1 ; a + 0 ; a * 0.5 ; a - 128 ; a / 3 ; a // 2 ; a // 2.5 ; a.clone().mul_(0.1) ; a + b ; a * b ; (a > 1) * b
    a[..., 1:] ; a[..., 1:-1, 1:-1] ; a[:, 1:] ; a[:, :, :, 1:] ; a[0] ; a[..., 0] ; a[None] ; a[..., None] ; a[:]
    a.mT ; a.transpose(0, 1) ; a.transpose(1, -1) ; a.movedim(0, -1) ; a.permute(2, 0, 1) ; a.t() ; a.flip(-1)
    F.pad(a, [1, 1]) ; F.pad(a, [1, 0, 0, 1]) ; F.pad(a, [-1, 1]) ; F.pad(a, [1, 1], "replicate")
    torch.cat([a[:1].flip(0), a]) ; torch.cat([a, a[..., -1:].flip(-1)], -1) ; torch.stack([a, a], -1)
    a.squeeze(0) ; a.unsqueeze(1).squeeze(1) ; a.flatten(1) ; a.reshape(a.size(0), -1) ; a.reshape(b.shape)
    a * a.size(0) ; a.sum() + b.size(-1) ; a.max() * b.size(0) ; a / (b.size(0) * b.size(1)) ; a.max() > b.size(0)
    a.reshape(a.size(0), a.size(1), -1) * a.size(1) ; a.new_ones(b.size(1), b.size(2)) * b.size(2)
    a.sum(-1) ; a.sum(1, keepdim=True) ; a.mean(-1, keepdim=True) ; a.softmax(2) ; a.relu() ; a.abs() ; a * a.sigmoid()
    a * (a.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt() * self.gain ; (a @ a.mT * 0.1).softmax(-1) @ a
    (a @ a.mT + b).softmax(-1) @ a ; a[b.sum(0).argmax(-1) * 0] ; a[b.argmax() * 0].add_(1) + a
    self.fc(a) ; self.conv(a) ; self.norm(a) ; self.unit(a) ; self.fc(a).float() ; self.norm(self.conv(a.float()))
"""
STEPS = [step.strip() for line in STEPS.strip().splitlines() for step in line.split(";")]
DTYPES = [torch.float32] * 4 + [torch.float64, torch.uint8, torch.int32, torch.int64, torch.bool, torch.bfloat16]


class Unit(nn.Module):
    def forward(self, x):
        return x.float()[..., 1:] * x.size(1)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.conv, self.norm, self.unit = nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), Unit()
        self.gain = nn.Parameter(torch.rand(4) + 1)


def drawn(chooser, rank, dtype):
    return (torch.rand([chooser.choice([4, 4, 4, 4, 1]) for _ in range(rank)]) * chooser.choice([3, 250])).to(dtype)


def source_of(chooser, example, scripted):
    """A model whose every step runs on the example."""
    model, lines, values, read = Layers().eval(), [], [example], set()
    for _ in range(chooser.randint(2, 7)):
        step, first = chooser.choice(STEPS), max(len(lines) - chooser.choice([0, 0, 0, 1]), 0)
        second = chooser.randint(0, len(lines))
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            values.append(eval(step, globals(), {"self": model, "a": values[first].clone(), "b": values[second]}))
            lines.append(f"a, b = x{first}, x{second}\n  x{len(lines) + 1} = {step}")
            read |= {at for name, at in (("a", first), ("b", second)) if re.search(rf"\b{name}\b", step)}
    # TorchScript drops what nothing reads, and so may take inputs on which that would raise.
    returned = "".join(f"x{at}, " for at in range(len(values)) if at not in read or chooser.random() < 0.1)
    text = "\n  ".join(["def forward(self, x0):", *lines, f"return ({returned})\n"])
    if scripted:
        script = torch.jit.script(type("Scripted", (Layers,), {})().eval())
        script.define(text)
        return script.save_to_buffer(), text
    exec(text, globals(), names := {})
    traced = torch.jit.trace(type("Traced", (Layers,), names)().eval(), example.clone(), check_trace=False)
    return traced.save_to_buffer(), text


def module_of(saved, example, folder, **options):
    program = program_of(saved)
    optimize(program, examples=[(example,)], **options)
    emitted = emit(program)
    emitted.write_weights(folder / "weights.safetensors")
    exec(emitted.code, names := {"__name__": "model", "__file__": str(folder / "model.py")})
    return names["load"](), emitted.code


def is_near(got, wanted):
    """For `fast`, which keeps results only within rounding."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    bound = 5e-2 if wanted.dtype == torch.bfloat16 else 1e-3
    scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
    return torch.allclose(got.double(), wanted.double(), bound, bound * scale, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scripted", [False, True], ids=["traced", "scripted"])
def test_the_module_agrees_at_every_rank_and_dtype_that_the_source_takes(scripted, tmp_path):
    count, compared = int(os.environ.get("UNJIT_FORMS", "60")), 0
    for seed in range(count):
        chooser = random.Random(seed)
        torch.manual_seed(seed)
        example = torch.rand([4] * chooser.choice([2, 3, 3, 4])) * 3
        saved, text = source_of(chooser, example, scripted)
        level = chooser.choice(["exact", "exact", "exact", "fast", "fast", "none"])
        model, code = module_of(saved, example, tmp_path, level=level, flat=chooser.random() < 0.3)
        for rank in (*range(6), example.dim(), example.dim()):
            x = drawn(chooser, rank, chooser.choice(DTYPES))
            try:
                wanted = [observe(torch.jit.load(io.BytesIO(saved)), (x,), optimized) for optimized in (True, False)]
            except (RuntimeError, IndexError, torch.jit.Error):
                continue
            story = f"seed {seed}, {level}, {x.dtype}{list(x.shape)}\n{text}\n{code}"
            try:
                got = observe(model, (x,))
            except Exception as error:
                error.add_note(story)
                raise
            # One executor promotes a traced number unlike its author, and the other drops the `* 1` of booleans.
            if level == "fast":
                assert any(all(map(is_near, (*got[0], *got[1]), (*each[0], *each[1]))) for each in wanted), story
            else:
                assert any(not difference(got, each) for each in wanted), story
            compared += 1
    assert compared > 2 * count
