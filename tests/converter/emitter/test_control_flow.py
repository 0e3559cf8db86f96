"""Scripted control flow comes back as its author wrote it."""

import inspect
import textwrap

import pytest
import torch
from torch import Tensor, nn

ROWS = torch.tensor([[1.0, 2.0], [-1.0, 50.0], [9.0, 10.0], [300.0, 3.0]])
CALLS = [(ROWS, 0), (ROWS, 1), (ROWS, 2), (ROWS.flip(0), 3), (-ROWS, 7), (ROWS[:1], -1)]


def chain_of_cases(x: Tensor, n: int) -> Tensor:
    if n == 0:
        y = x.sum(0)
    elif n == 1:
        y = x.mean(0)
    elif n == 2:
        y = x.prod(0)
    else:
        raise ValueError(f"no mode {n}")
    return y * 2


def guards(x: Tensor, n: int) -> Tensor:
    assert n >= 0, "n is negative"
    if n == 0:
        return x
    if n > 2 and x.size(0) > 1:
        return -x
    return x * n


def counted_loop_with_exits(x: Tensor, n: int) -> Tensor:
    total = x[0]
    for i in range(x.size(0)):
        if i == n:
            continue
        if x[i, 0] > 100:
            break
        total = total + x[i]
    return total


def return_from_nested_loops(x: Tensor, n: int) -> int:
    for i in range(x.size(0)):
        for j in range(x.size(1)):
            if x[i, j] > n:
                return i * 10 + j
    return -1


def while_with_exits(x: Tensor, n: int) -> int:
    steps = 0
    while steps < n:
        steps += 1
        if steps == 2:
            continue
        if x.sum() < steps:
            break
        x = x / 8
    return steps


def endless_loop(x: Tensor, n: int) -> Tensor:
    while True:
        x = x / 2
        if x.abs().max() < 1:
            break
    return x * n


def stepped_range(x: Tensor, n: int) -> Tensor:
    for step in range(n, 0, -2):
        x = x + step
    return x


def fixed_range(x: Tensor, n: int) -> Tensor:
    for power in range(1, 4):
        x = x * n + power
    return x


def swapping(x: Tensor, n: int) -> Tensor:
    older = x[0]
    newer = x[-1]
    for _ in range(n):
        older, newer = newer, older + newer
    return older


def loop_over_lists(x: Tensor, n: int) -> Tensor:
    rows = x.unbind()
    scales = [i + n % 9 for i in range(len(rows))]
    for row, scale in zip(rows, scales):  # noqa: B905
        x = x + row * scale
    for index, row in enumerate(rows):
        x = x - row * index
    return x


def without_gradients(x: Tensor, n: int) -> Tensor:
    with torch.no_grad():
        y = x * n
    return y + x


@pytest.mark.parametrize(
    "function",
    [
        chain_of_cases,
        guards,
        counted_loop_with_exits,
        return_from_nested_loops,
        while_with_exits,
        endless_loop,
        stepped_range,
        fixed_range,
        swapping,
        loop_over_lists,
        without_gradients,
    ],
)
def test_gives_back_the_authors_text(write, function):
    written = write(torch.jit.script(function), *CALLS)
    body = textwrap.dedent(inspect.getsource(function).partition("\n")[2])
    assert body.replace("scales):  # noqa: B905", "scales, strict=False):") in written, written.code
    assert not written.lint()


def test_a_list_that_grows_is_not_iterated_directly(write):
    def function(x: Tensor, n: int) -> int:
        items = [n, 2]
        for item in items:
            items.append(item + x.size(0))
        return len(items)

    assert "for i in range(len(items)):" in write(torch.jit.script(function), *CALLS)


def test_raises_the_authors_exception(write):
    model = write(torch.jit.script(chain_of_cases), *CALLS).model
    with pytest.raises(ValueError, match="no mode 5"):
        model(ROWS, 5)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(2) for _ in range(3))

    def forward(self, x: Tensor, n: int) -> list[Tensor]:
        features = []
        for layer, norm in zip(self.layers, self.norms):  # noqa: B905
            x = norm(layer(x))
            if n > 1:
                x = x.relu()
            features.append(x)
        return features


def test_rolls_up_the_loop_over_module_lists(write):
    assert "for layer, norm in zip(self.layers, self.norms, strict=True):" in write(torch.jit.script(Stack()), *CALLS)


@torch.jit.interface
class Expert(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 3)])

    def forward(self, x: Tensor, n: int) -> Tensor:
        expert: Expert = self.experts[n]
        return expert.forward(x)


def test_calls_a_module_chosen_at_run_time(write):
    write(torch.jit.script(Mixture()), (ROWS, 0), (ROWS, 1), (ROWS, 2))


def halve(x: Tensor, n: int) -> Tensor:
    return x / 2 + n


def test_a_fork_becomes_a_call(write):
    def function(x: Tensor, n: int) -> Tensor:
        futures = [torch.jit.fork(halve, x, i) for i in range(n)]
        for future in futures:
            x = x + torch.jit.wait(future)
        return x

    written = write(torch.jit.script(function), *CALLS)
    assert "halve(x, i)" in written
    assert "torch.jit" not in written
