"""The types, attributes and methods of scripted modules."""

from enum import Enum
from typing import NamedTuple, Optional, Union

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unjit.converter.errors import UnsupportedError

X = torch.arange(6.0).view(2, 3)


class Mode(Enum):
    SUM = "sum"
    MAX = "max"
    UNUSED = "unused"


class Range(NamedTuple):
    low: float
    high: float


class Found(NamedTuple):
    values: Tensor
    limits: Range
    note: Optional[str]


class Meter:
    def __init__(self, decay: float):
        self.decay = decay
        self.level = torch.zeros(3)
        self.calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        self.calls += 1
        self.level = self.level * self.decay + x
        return self.level / self.calls

    @staticmethod
    def unit() -> float:
        return 2.0


class Pool(nn.Module):
    limits: Range

    def __init__(self):
        super().__init__()
        self.mode, self.limits, self.meter = Mode.MAX, Range(-1.0, 4.0), Meter(0.5)
        self.labels = {"cat": [1, 2], "dog": [3]}
        self.tables = [torch.rand(3, 40), torch.ones(2)]

    def forward(self, x: Tensor, note: Optional[str] = None, shift: Tensor = torch.zeros(3)) -> Found:  # noqa: B008
        y = x.amax(0) if self.mode == Mode.MAX else x.sum(0) + shift
        y = self.meter(y.clamp(self.limits.low, self.limits.high)) * Meter.unit()
        return Found(y @ self.tables[0] + self.tables[1][0], self.limits, note)

    @torch.jit.export
    def switch(self) -> str:
        self.mode = Mode.SUM
        return self.mode.name + self.mode.value


def test_keeps_enums_named_tuples_objects_and_their_state(write):
    written = write(torch.jit.script(Pool()))
    for step in range(3):
        with written.script.running():
            want = written.script.module(X + step, "hello")
        got = written.model(X + step, "hello")
        assert torch.equal(got.values, want.values)
        assert (got.limits.high, got.note) == (4.0, "hello")
        assert written.agree(method="switch") == "SUMsum"
    assert [member.name for member in written.python.Mode] == ["SUM", "MAX", "UNUSED"]
    assert "note: str | None = None, shift: Tensor = DEFAULT_SHIFT) -> Found:" in written
    assert written.model.labels == {"cat": [1, 2], "dog": [3]}
    assert not written.lint()


class Reduce(nn.Module):
    def forward(self, x: Tensor, mode: Mode = Mode.MAX, other: Optional[Mode] = None) -> Tensor:
        return x.amax(0) if mode == Mode.MAX and other is None else x


def test_an_enum_as_a_default(write):
    assert "mode: Mode = Mode.MAX, other: Mode | None = None" in write(torch.jit.script(Reduce()), X)


class Counter(nn.Module):
    history: list[Tensor]
    last: Optional[Tensor]

    def __init__(self):
        super().__init__()
        self.history, self.last, self.steps = [], None, 0
        self.register_buffer("level", torch.ones(3))

    def forward(self, x):
        before, last = self.level, self.last
        self.level = self.level + x.sum(0)
        self.steps += 1
        self.last = x
        self.history.append(before)
        return before * self.steps + len(self.history) + (x if last is None else last)

    @torch.jit.export
    def reset(self):
        self.history.clear()
        self.steps = 0


def test_state_lasts_between_calls_and_methods(write):
    written = write(torch.jit.script(Counter()), X, X + 1, X * 2)
    written.agree(method="reset")
    written.agree(X)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.rnn = nn.BatchNorm1d(3), nn.Dropout(0.4), nn.LSTM(3, 2, num_layers=2)

    def forward(self, x):
        if self.training:
            x = x + 1
        return self.rnn(F.dropout(self.drop(self.norm(x)), 0.2, self.training))[0]


def test_scripted_layers_are_layers_again_and_still_train(write):
    written = write(torch.jit.script(Noisy()), X)
    assert (
        "self.norm = nn.BatchNorm1d(3)\nself.drop = nn.Dropout(p=0.4)\nself.rnn = nn.LSTM(3, 2, num_layers=2)"
        in written
    )
    evaluated = written.agree(X)
    written.model.train()
    written.script.module.train()
    assert not torch.equal(written.agree(X), evaluated)


def choose(kinds: tuple[torch.dtype, int], wide: bool) -> torch.dtype:
    return torch.float64 if wide else kinds[0]


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind = torch.int16

    def forward(self, x, wide: bool):
        if x.dtype in (torch.float16, torch.int64):
            return x.to(self.kind) + 6
        if x.dtype == torch.float32:
            return torch.ones(6, dtype=choose((x.dtype, 6), wide))
        return x


def test_dtypes_are_dtypes_and_numbers_stay_numbers(write):
    calls = [(X.to(dtype), wide) for dtype in (torch.float32, torch.int64, torch.int8) for wide in (True, False)]
    written = write(torch.jit.script(Casting()), *calls)
    assert "x.dtype == torch.float32" in written
    assert "self.kind = torch.int16" in written


def test_containers(write):
    def function(items: Union[Tensor, list[Tensor]], table: dict[str, int]):
        parts = [items] if isinstance(items, Tensor) else items
        sizes = parts[0].shape[:1] + [len(parts)]
        result: dict[str, list[int]] = {}
        for key, value in table.items():
            result[key.upper()] = sizes + [value]
        del table["a"]
        return result, parts[0].split(1), parts[0].shape == [2, 3]

    write(torch.jit.script(function), (X, {"a": 1, "b": 2}), ([X[0], X], {"a": 3}))


def test_pads_by_amounts_that_are_an_input(write):
    def function(x: Tensor, amounts: Tensor) -> Tensor:
        listed: list[int] = amounts.tolist()
        return F.pad(x, listed)

    write(torch.jit.script(function), (X, torch.tensor([1, 2])), (X, torch.tensor([-1, 0, 2, 1])))


class Unconvertible(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = nn.Module()
        self.packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(X, 1.0, 0, torch.qint8), None)

    def forward(self, x):
        return x + torch.dequantize(self.packed.unpack()[0])


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Unconvertible()

    def forward(self, x):
        return self.inner(x)


def doubled(module, inputs: tuple[Tensor], result: Tensor) -> Tensor:
    return result * 2


def test_lists_every_obstacle_with_its_module(write):
    module = Hooked()
    module.register_forward_hook(doubled)
    with pytest.raises(UnsupportedError) as refusal:
        write(torch.jit.script(module))
    assert refusal.value.details == (
        "a call of torch.classes.quantized.LinearPackedParamsBase.unpack in inner (Unconvertible)",
        "a forward hook in the model (Hooked)",
    )


def test_isinstance_tells_apart_what_torchscript_does(write):
    def function(x: Union[list[int], list[Tensor], int, bool, tuple[int, int], tuple[int, int, int]]) -> int:
        if isinstance(x, list[int]):
            return 0
        if isinstance(x, int):
            return 1
        return 2 if isinstance(x, tuple[int, int]) else 3

    written = write(torch.jit.script(function))
    assert [written.model(x) for x in ([1], 5, (1, 2), [X], True, (1, 2, 3))] == [0, 1, 2, 3, 3, 3]


def test_a_question_about_the_device_keeps_its_device(write):
    def function(x: Tensor) -> Tensor:
        return x * 2 if x.device == torch.device("cuda") else x

    assert torch.equal(write(torch.jit.script(function), X).model(X), X)


def test_dtypes_that_pass_through_containers(write):
    def function(x: Tensor, name: str):
        kinds = {"wide": torch.float64}
        order = [torch.int8, torch.int16]
        return x.to(kinds.get(name, torch.int32)), x.to(order.pop()), [x.to(kind) for _, kind in kinds.items()]

    write(torch.jit.script(function), (X, "wide"), (X, "other"))


def test_takes_a_tuple_for_a_list(write):
    def function(x: Tensor, shape: list[int]) -> Tensor:
        return x.view([1] + shape)

    assert write(torch.jit.script(function), (X, [6])).model(X, (3, 2)).shape == (1, 3, 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.drop = nn.Parameter(torch.ones(3)), nn.Dropout(0.5)
        self.state, self.half = torch.zeros(3), torch.ones(3) / 2
        self.seen = [0]
        self.also_seen = [1]

    def forward(self, x):
        self.drop.training = True
        self.state = self.drop(self.state + x.sum(0)) * self.half
        self.seen.append(x.size(0))
        return self.state, len(self.also_seen)

    @torch.jit.export
    def forward2(self):
        self.state = self.start
        self.also_seen = self.seen


def test_state_that_is_reset_to_a_parameter_or_shared_before_saving(write):
    script = torch.jit.script(Recurrent())
    script.forward2()
    script(X)
    written = write(script, X)
    written.agree(method="forward2")
    written.agree(X)
    assert list(written.model.state_dict()) == ["start"]


class Pair(nn.Module):
    def forward(self, x):
        return x + 1, x

    @torch.jit.export
    def forward_once(self, x):
        return x + 1, x

    @torch.jit.export
    def forward2(self) -> int:
        return 0


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = Pair()

    def forward(self, x):
        first, second = self.pair(x)
        return first * second + self.pair.forward2()


def test_a_scripted_child_keeps_its_methods_as_they_are(write):
    pair = write(torch.jit.script(Outer()), X).model.pair
    assert (len(pair(X)), len(pair.forward_once(X)), pair.forward2()) == (2, 2, 0)
