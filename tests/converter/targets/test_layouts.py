"""Pads, crops and transposes, on which the runtimes disagree. All must be exact."""

import random
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn


def numbered(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).view(shape) + 1).to(dtype)


def assert_exact(result):
    assert (result.status, result.error) == ("verified", 0), result.problems


def pad_one_axis(x, axis, amounts, mode):
    rows = x.movedim(axis, -1)
    return F.pad(rows.reshape(1, -1, rows.size(-1)), amounts, mode).view(*rows.shape[:-1], -1).movedim(-1, axis)


def random_step(draw, shape):
    rank, kind = len(shape), draw.choice(["constant", "constant", "mode", "mode", "any_axis", "crop", "permute"])
    mode, axis = draw.choice(["reflect", "replicate", "circular"]), draw.randrange(len(shape))
    if kind == "constant":
        amounts = [draw.randint(-((size - 1) // 2), 2) for size in shape[axis:][::-1] for _ in range(2)]
        fill = draw.choice([0.0, 1.3, -7.0, -float("inf")])
        return lambda x: F.pad(x, amounts, value=fill)
    if kind == "mode" and rank > 1:
        sizes = shape[::-1][: draw.choice([count for count in (rank - 2, rank - 1) if 1 <= count <= 3])]
        amounts = [draw.randint(-(size > 3), min(size - 1, 2)) for size in sizes for _ in range(2)]
        return lambda x: F.pad(x, amounts, mode)
    if kind in ("mode", "any_axis"):
        amounts = [draw.randint(0, min(shape[axis] - 1, 2)) for _ in range(2)]
        return lambda x: pad_one_axis(x, axis, amounts, mode)
    if kind == "crop":
        starts = [draw.randrange(min(size, 2)) for size in shape]
        cuts = [
            slice(at, max(size - draw.randrange(2), at + 1), draw.choice([1, 1, 2]))
            for at, size in zip(starts, shape, strict=True)
        ]
        return lambda x: x[tuple(cuts)]
    order = draw.sample(range(rank), rank)
    return lambda x: x.permute(order)


class Chains(nn.Module):
    def __init__(self, seed, count):
        super().__init__()
        draw, self.chains, self.inputs = random.Random(seed), [], []
        for number in range(count):
            x = numbered(*(draw.choice([1, 2, 3, 4, 5, 8]) for _ in range(1 + number % 5)))
            self.inputs.append(x)
            self.chains.append([])
            for _ in range(draw.randint(1, 4)):
                self.chains[-1].append(random_step(draw, x.shape))
                x = self.chains[-1][-1](x)

    def forward(self, inputs):
        results = list(inputs)
        for number, chain in enumerate(self.chains):
            for step in chain:
                results[number] = step(results[number])
        return tuple(results)


def test_random_chains(exported, target):
    chains = Chains(seed=0, count=25 if target == "onnx" else 150)
    assert_exact(exported(target, chains, chains.inputs, static=True))


class Published(nn.Module):
    """The kinds of case that the runtimes' own tests have."""

    def forward(self, matrix, image, volume, whole):
        framed = F.pad(F.pad(F.pad(volume, (2, 0, 1, 2, 0, 1), "replicate"), (0, 2, 1, 1), value=1.3), (1,) * 6)
        turned = F.pad(F.pad(image, (2, 1, 1, 2), "reflect").permute(0, 2, 3, 1), (0, 0, 2, 2), value=-1.0)[:, 1:, :-2]
        return (
            framed,
            turned,
            torch.cat([matrix[:, :2].flip(1), matrix, matrix[:, -1:].flip(1)], 1),
            F.pad(image, (2, 1, 3, 3, 3, 4, 1, 2)),
            image[:, :, 1:, 1:],
            F.pad(whole, (-1, -1, 1, 1, -1, 0, -2, 1)),
        )


def test_a_converted_model_of_chains(converted, target):
    inputs = numbered(2, 3), numbered(1, 3, 4, 5), numbered(1, 2, 3, 4, 5), numbered(4, 6, 2, 3, dtype=torch.int32)
    assert_exact(converted(Published(), *inputs, to=[target]).targets[0])


class PadBy(nn.Module):
    def __init__(self, fill: float):
        super().__init__()
        self.fill = fill

    def forward(self, x, amounts):
        numbers: list[int] = amounts.long().tolist()
        return F.pad(x, numbers, value=self.fill)


@pytest.mark.parametrize(("fill", "dtype"), [(0.0, torch.int32), (2.5, torch.float32)])
def test_mnn_pads_by_amounts_that_come_at_run_time(converted, fill, dtype):
    x = numbered(2, 6, 4, 5, dtype=dtype)
    conversion = converted(torch.jit.script(PadBy(fill)), x, torch.tensor([1, 0, 2, 1, 0, 1, 1, 0]), to=["mnn"])
    model = runpy.run_path(conversion.folder / "run_mnn.py")["load"]()
    for amounts in ([-1, -1, -1, -1, 0, 0, 0, 0], [-1, 1, 2, -2, 1, 1, 3, -1]):
        np.testing.assert_array_equal(model(x, amounts)[0], F.pad(x, amounts, value=fill), strict=True)


def litert_outputs(folder):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_path=str(folder / "model.tflite")).get_output_details()


def test_litert_pads_real_float16(exported, folder):
    result = exported("litert", lambda x: F.pad(x, (2, 1, 3, 3, 3, 4, 1, 2)), numbered(2, 1, 2, 3, dtype=torch.half))
    assert_exact(result)
    assert litert_outputs(folder)[0]["dtype"] == np.float16
    assert result.nnapi.obstacles == ["PAD on float16"]


def pad_quantized(x):
    return F.pad(torch.quantize_per_tensor(x, 2.3, 9, torch.quint8), (2, 1, 3, 3, 3, 4, 1, 2)).int_repr()


def test_litert_keeps_the_scale_and_the_zero_point(exported, folder):
    assert_exact(exported("litert", pad_quantized, numbered(1, 1, 2, 3)))
    assert litert_outputs(folder)[0]["quantization"] == (pytest.approx(2.3), 9)


def test_a_runtime_without_quantized_tensors_rounds_in_floats(exported):
    assert_exact(exported("ncnn", pad_quantized, numbered(1, 1, 2, 3)))
