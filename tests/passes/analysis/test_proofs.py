"""What the ops prove of an input, and what they do not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.context import Context

X = torch.rand(1, 3, 4, 4)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 3, 1), nn.Linear(4, 4)


@pytest.fixture
def proven(read):
    """The ranks below 7 and the dtype that are possible for `x`, in a script with these lines."""

    def prove(*lines):
        script = torch.jit.script(type("Scripted", (Layers,), {})().eval())
        script.define("\n  ".join(["def forward(self, x, flag: bool):", *lines]) + "\n")
        program = read(script)
        shapes, x = Context(program).shapes, program.root.methods["forward"].body.params[0]
        return sorted(shapes.ranks(x) & set(range(7))), shapes.dtype(x)

    return prove


ANY = list(range(7))


@pytest.mark.parametrize(
    ("lines", "ranks", "dtype"),
    [
        (["return self.conv(x)"], [3, 4], torch.float32),
        (["return self.fc(x.relu()[:, 1:].mT)"], ANY[2:], torch.float32),
        (["return self.conv(x[None])"], [2, 3], torch.float32),
        (["return self.conv(x.float())"], [3, 4], None),
        (["return self.conv(x * 0.5)"], [3, 4], None),
        (["return x.permute(1, 0, 2)"], [3], None),
        (["n, c, h, w = x.shape", "return x * n"], [4], None),
        (["assert x.dim() == 2", "return x"], [2], None),
        (["if len(x.shape) < 5:", "  raise ValueError('few')", "return x"], [5, 6], None),
        (["y = self.conv(x)", "return y.relu() if flag else y.tanh()"], [3, 4], torch.float32),
    ],
)
def test_an_op_that_would_raise_proves_a_form(proven, lines, ranks, dtype):
    assert proven(*lines) == (ranks, dtype)


@pytest.mark.parametrize(
    "lines",
    [
        ["return self.conv(x) if flag else x"],
        ["y = self.conv(x)", "return x"],
        ["both = self.conv(x), x", "return both[1]"],
        ["y = x", "for _ in range(int(flag)):", "  y = self.conv(x)", "return y"],
        ["if flag:", "  return x", "return self.conv(x)"],
        ["if flag:", "  assert x.dim() == 2", "return x"],
        ["return self.conv(x.unsqueeze_(0))"],
        ["sizes = x.size()", "sizes.append(1)", "n, c = sizes", "return x * n"],
    ],
    ids=["branch", "unread", "unread item", "loop", "early return", "assertion in a branch", "reshaped", "sizes grow"],
)
def test_an_op_that_may_not_run_proves_nothing(proven, lines):
    assert proven(*lines) == (ANY, None)


def test_a_traced_convolution_takes_no_image_without_a_batch(read, net):
    program = read(net(lambda m, x: m.conv(F.pad(x, (1, 1))), conv=nn.Conv2d(3, 3, 1)), X)
    assert Context(program).shapes.rank(program.root.methods["forward"].body.params[0]) == 4


def test_a_method_that_is_called_twice_knows_what_holds_in_both_calls(read):
    class Inner(nn.Module):
        def forward(self, x):
            return x.float()

    class Outer(Layers):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x, y):
            return self.inner(self.fc(x)), self.inner(y)

    program = read(torch.jit.script(Outer()))
    assert Context(program).shapes.dtype(program.root.children["inner"].methods["forward"].body.params[0]) is None
