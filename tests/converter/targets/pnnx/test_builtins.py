"""A script's lists, dicts, objects and numbers either reach the graph or are refused by name."""

import enum
import math
import re
from typing import Any, Dict, List, NamedTuple, Optional

import pytest
import torch
from torch import Tensor, nn

from unjit.converter.targets.pnnx import files
from unjit.converter.targets.pnnx.running import Runner


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


class Mode(enum.Enum):
    ONE = 1
    TWO = 2


class Box:
    def __init__(self, value: Tensor):
        self.value = value

    def grow(self, by: float):
        self.value = self.value * by


class Comprehension(nn.Module):
    def forward(self, x):
        scaled = {name: x * float(index + 2) for index, name in enumerate("a,b".split(","))}
        shifted = {name.upper(): y + 1 for name, y in scaled.items()}
        return shifted["A"] * shifted["B"]


class Dicts(nn.Module):
    def forward(self, x):
        first = dict([("a", x + 1)])
        first.update({"b": -x})
        second, numbers = first.copy(), torch.jit.annotate(Dict[int, float], {})
        numbers[x.size(0)] = float(x.sum())
        del first["a"]
        y = first.get("a", x * 2) * first.setdefault("c", x - 1) + first.pop("b")
        first.clear()
        return y * numbers[3] + second.popitem()[1] + len(first) + int("b" in second)


class Lists(nn.Module):
    def forward(self, x):
        items, order = [x, x + 1] * 2, [3, 1, 2]
        items += [x * 3]
        items.reverse()
        items[1] = -x
        del items[2]
        order.sort()
        order.remove(2)
        rows: List[int] = torch.arange(2).tolist()
        return torch.cat(items.copy())[rows] * order[1] + [x, -x][int(x.sum() > 0)][0]


class Numbers(nn.Module):
    def forward(self, x):
        ends = [float(x.max()), float(x.min())]
        y = x * max(ends) + sum(ends) + torch.tensor(ends).sum() + torch.tensor(int(x.max() * 9))
        return y * len(str(x.size(0) * 10) + "ab") + math.sqrt(float(x.abs().sum()))


class Objects(nn.Module):
    pair: Pair

    def __init__(self):
        super().__init__()
        self.box, self.pair = Box(torch.rand(4)), Pair(torch.rand(4), torch.rand(4))

    def forward(self, x):
        box, mode = Box(x), Mode.TWO if x.dim() > 1 else Mode.ONE
        box.grow(3.0)
        maybe: Optional[Tensor] = x if mode == Mode.TWO else None
        anything: Any = 1
        if x.dim() > 1:
            anything = x
        y = anything * 2 if isinstance(anything, Tensor) else x
        return box.value * mode.value + self.box.value + self.pair.second + torch.jit._unwrap_optional(maybe) * y


@pytest.mark.parametrize("module", [Comprehension, Dicts, Lists, Numbers, Objects])
def test_converts(module, cli, saved, tmp_path):
    model = module()
    run = cli("convert", saved(torch.jit.script(model)), "--input", "3x4", "--to", "pnnx")
    assert run.status == 0, run.out + run.err
    runner = Runner(files.read(tmp_path / "model" / files.PARAM, tmp_path / "model" / files.BIN))
    for x in (torch.randn(3, 4) + 2, torch.randn(3, 4) - 2):
        torch.testing.assert_close(runner(x)[0], torch.jit.script(model)(x))


class Sorting(nn.Module):
    def forward(self, x):
        ends = [float(x.max()), float(x.min())]
        ends.sort()
        return x * ends[0]


class Keyed(nn.Module):
    def forward(self, x):
        return {int(x.argmax()): x}[int(x.argmax())] + 1


class Cutting(nn.Module):
    def forward(self, x):
        return torch.cat([x, -x][: int(x.sum() > 0) + 1])


class Dividing(nn.Module):
    def forward(self, x):
        whole, rest = divmod(int(x.sum()), 2)
        return x * whole + rest


@pytest.mark.parametrize(
    ("module", "op"),
    [(Sorting, "aten::sort"), (Keyed, "prim::DictConstruct"), (Cutting, "aten::slice"), (Dividing, "aten::divmod")],
)
def test_refuses_what_depends_on_the_inputs(module, op, cli, saved):
    run = cli("convert", saved(torch.jit.script(nn.Sequential(module()))), "--input", "3x4", "--to", "pnnx")
    assert run.status == 3
    assert f"{op} " in run.out
    assert re.search(r"in 0 \(\w+.forward, line \d+ of model.py\): .* depends on the values", " ".join(run.out.split()))
