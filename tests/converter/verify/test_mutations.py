"""Plant faults in generated modules, and see that the check catches each one that matters.

Whether a fault matters is judged apart from the check: by `torch.testing`, on inputs and sizes that
the check never sees. Run with `-s` for the counts.
"""

import ast
import copy
import shutil
from collections import Counter

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import unjit
from samples import masked_transformer, pad_chains, residual_cnn
from unjit.converter.sources.interface import open_source
from unjit.converter.verify.judging import load_model
from unjit.converter.verify.reference import Reference
from unjit.converter.verify.verifier import Verifier


class Tracker(nn.Module):
    """Keeps state in a buffer and in a number, and writes to its input."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)
        self.register_buffer("level", torch.randn(6))
        self.steps = 0

    def forward(self, x: Tensor):
        self.steps += 1
        x.clamp_(-1.5, 1.5)
        y = self.mix(x)
        y[:, 1::2].mul_(0.5)
        self.level.mul_(0.75)
        self.level.add_(y.mean(0), alpha=0.25)
        return F.pad(y - self.level, (1, 2), value=0.5).cumsum(1), y.softmax(0) / self.steps, y.half()


def tokens(batch, length):
    return torch.randint(500, (batch, length)), (torch.arange(length) < torch.randint(2, length, (batch, 1))).long()


def padded(n):
    return tuple(torch.randn([size + n for size in shape]) for shape in ((1, 9), (2, 2, 9), (1, 2, 7, 8), (1,) * 5))


# A model, how it is converted, and the unseen calls for size 1, 2 and 3.
MODELS = [
    (residual_cnn.traced, {}, lambda n: (torch.randn(n, 3, 9 + n, 14 - n),)),
    (masked_transformer.traced, {}, lambda n: tokens(n + 1, 4 + 5 * n)),
    (pad_chains.traced, {"optimize": "none"}, padded),
    (lambda: torch.jit.script(Tracker().eval()), {"inputs": ["5x6"]}, lambda n: (torch.randn(2 * n + 1, 6),)),
]
SWAPS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.Eq: ast.NotEq}
AXIS_TAKERS = {"mean", "softmax", "cumsum", "transpose", "permute", "flatten", "size", "unsqueeze", "unbind"}


def replacements(node, call):
    """Each kind of fault that can be planted at a node, with the code that takes its place."""
    text = ast.unparse(node)
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        kind = "axis" if call in AXIS_TAKERS else "pad amount" if "pad" in call.lower() else "constant"
        yield kind, repr(node.value + 1 if type(node.value) is int else node.value * 1.05)
    if isinstance(node, ast.BinOp) and type(node.op) in SWAPS:
        yield "operator", ast.unparse(ast.BinOp(node.left, SWAPS[type(node.op)](), node.right))
    if isinstance(node, ast.Call) and text.startswith("self."):
        yield "dtype", f"{text}.bfloat16().float()"
        yield "NaN", f"{text}.index_fill(-1, torch.tensor([1]), torch.nan)"
    if isinstance(node, ast.Expr | ast.AugAssign) and not text.startswith(("super", "'")):
        yield "lost state" if text.startswith("self.") else "dropped write", "pass"
    if isinstance(node, ast.Assign) and text.startswith("self.steps = self"):
        yield "lost state", "pass"


def code_faults(code):
    """Faults in the classes of model.py."""
    lines = code.splitlines(keepends=True)

    def visit(node, call):
        if isinstance(node, ast.expr | ast.stmt):
            before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
            after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
            for kind, new in replacements(node, call):
                yield kind, before + (f"({new})" if isinstance(node, ast.expr) else new) + after
        if isinstance(node, ast.Call):
            call = ast.unparse(node.func).rpartition(".")[2]
        for child in ast.iter_child_nodes(node):
            yield from visit(child, call)

    for node in ast.parse(code).body:
        if isinstance(node, ast.ClassDef):
            yield from visit(node, "")


def planted(original, folder):
    """Fill the folder with one faulty copy after another, and yield the kind of each fault."""
    shutil.copytree(original, folder)
    for kind, code in code_faults((original / "model.py").read_text()):
        (folder / "model.py").write_text(code)
        yield kind
    shutil.copy(original / "model.py", folder)
    with safetensors.safe_open(original / "weights.safetensors", "pt") as file:
        weights, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()
    for key, weight in weights.items():
        if weight.is_floating_point():
            changed = weight.clone()
            changed.view(-1)[torch.randint(weight.numel(), ())] += 0.25
            (folder / "weights.safetensors").unlink()
            safetensors.torch.save_file({**weights, key: changed}, folder / "weights.safetensors", metadata)
            yield "weight"


@torch.no_grad()
def behaviour(model, calls):
    calls = copy.deepcopy(calls)
    return [*(model(*args) for args in calls), *calls]


def matters(folder, calls, expected, times=1):
    """Whether an output is off by more than so many times the tolerance."""
    try:
        for ours, theirs in zip(behaviour(load_model(folder), calls), expected, strict=True):
            for pair in zip(*((each,) if isinstance(each, Tensor) else each for each in (ours, theirs)), strict=True):
                rtol = times * {torch.float16: 1e-2, torch.float32: 1e-4}.get(pair[1].dtype, 0)
                torch.testing.assert_close(*pair, rtol=rtol, atol=rtol * float(pair[1].abs().max()))
    except Exception:
        return True
    return False


def test_every_fault_that_changes_an_output_is_caught(saved, tmp_path):
    total, harmful, by_source, by_record = Counter(), Counter(), Counter(), Counter()
    for number, (make, options, unseen) in enumerate(MODELS):
        source = saved(make())
        original = unjit.convert(source, tmp_path / f"original{number}", **options).folder
        verifier = Verifier(open_source(source), Reference.read(original / "reference.pt").recording, None)
        calls = [unseen(size) for size in (1, 2, 3)]
        expected = behaviour(torch.jit.load(source), calls)
        assert verifier.verify(original)
        assert not matters(original, calls, expected)
        folder = tmp_path / f"mutant{number}"
        for kind in planted(original, folder):
            total[kind] += 1
            if matters(folder, calls, expected):
                harmful[kind] += 1
                by_source[kind] += not verifier.verify(folder)
                if unjit.check(folder):  # a fault near the tolerance is beyond it on some inputs only
                    assert not matters(folder, calls, expected, times=10)
                else:
                    by_record[kind] += 1
    for kind in total:
        print(f"| {kind} | {total[kind]} | {harmful[kind]} | {by_source[kind]} | {by_record[kind]} |")
    assert by_source == harmful
    assert harmful.total() >= 200
    assert len(harmful) == 9
