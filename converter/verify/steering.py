"""Two aids for comparing a model that cannot match its source end to end: fixed random numbers, and steering."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unjit.converter.sources.noise import noise_table
from unjit.converter.values import dtype_name, is_ordinary
from unjit.converter.verify.comparison import RTOL, Comparison, Tolerance

_DRAWS = {"rand": "uniform", "rand_like": "uniform", "randn": "normal", "randn_like": "normal"}
_SAMPLED = 32  # elements that are sampled to find the nearest tensor quickly


def _noise_like(x: Tensor, kind: str) -> Tensor:
    table = noise_table(kind)
    return table[torch.arange(x.numel()) % len(table)].view(x.shape).to(x.dtype)


class FixedNoise(TorchFunctionMode):
    """Each draw takes its numbers from a table, as `fix_noise` makes an ONNX file do."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name == "bernoulli" and len(args) == 1:
            return (_noise_like(args[0], "uniform") < args[0]).to(result.dtype)
        if name == "multinomial":
            bounds = (args[0] / args[0].sum(-1, keepdim=True)).cumsum(-1)
            return (bounds[..., None, :] < _noise_like(result.to(bounds.dtype), "uniform")[..., None]).sum(-1)
        return _noise_like(result, _DRAWS[name]) if name in _DRAWS else result


class Steering(TorchFunctionMode):
    """When an op's result is close to one of the `inner` tensors, continue with that tensor instead.

    This stops later layers from amplifying rounding differences. A result beyond the tolerance is left as it is.
    """

    def __init__(self, inner: Sequence[Tensor]) -> None:
        super().__init__()
        self._alike: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)
        for x in inner:
            self._alike[x.shape, x.dtype].append(x)
        self._samples = {key: torch.stack(list(map(_sampled, own))) for key, own in self._alike.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and is_ordinary(result) and (result.shape, result.dtype) in self._alike:
            theirs = self._nearest(result)
            if not torch.equal(result, theirs) and _is_near(result, theirs):
                return torch.empty_like(result).copy_(theirs)
        return result

    def _nearest(self, x: Tensor) -> Tensor:
        key = x.shape, x.dtype
        order = (self._samples[key] - _sampled(x)).abs().amax(1).argsort(stable=True)
        likely = [self._alike[key][at] for at in order[:4].tolist()]
        return min(likely, key=lambda theirs: float(_distances(x, theirs).sum()))


def _sampled(x: Tensor) -> Tensor:
    return x.flatten()[:: x.numel() // _SAMPLED + 1].float().nan_to_num(0, 0, 0)


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours.double() - theirs.double()).abs().nan_to_num(0)


def _is_near(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two tensors agree. One quantized integer in a hundred may be off by one."""
    distances = _distances(ours, theirs)
    if not ours.is_floating_point():
        return bool(distances.max() <= 1 and distances.sum() <= 1 + ours.numel() / 100)
    most = RTOL.get(dtype_name(ours.dtype), 0) * theirs.double().nan_to_num(0, 0, 0).abs().max()
    if distances.max() > most or _leans(ours.double(), theirs.double()):
        return False
    return not Comparison(Tolerance()).compare(ours, theirs, "").differences


def _leans(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the smallest elements are off to one side, as they are where an epsilon or a clamp is missing.

    Rounding errs to both sides, and seldom gives an exact zero.
    """
    sides = (ours - theirs)[(ours - theirs).abs() > theirs.abs() / 100].sign()
    lost = ((ours == 0) & (theirs != 0)).sum()
    return bool(sides.sum().abs() > 4 * len(sides) ** 0.5 or lost > 2 + (theirs == 0).sum())
