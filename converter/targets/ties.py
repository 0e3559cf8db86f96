"""The results that depend on the order of nearly equal scores, which the last digits of any kernel decide."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.calls import Calls, Sample
from unjit.passes.lower.mode import Mode

_NEAR = 1e-5  # scores within this relative distance may be sorted in either order
_MOST_TURNS = 8


class _Turning(Mode):
    """Sorts so that each run of nearly equal scores is rotated by some places."""

    def __init__(self, places: int) -> None:
        super().__init__()
        self._places, self.longest = places, 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._schema.name, kwargs or {}
        if name == "torchvision::nms":
            order = self._order(args[1], descending=True)
            return order[op(args[0][order], -torch.arange(len(order), dtype=args[1].dtype), *args[2:])]
        if name not in ("aten::topk", "aten::sort") or not args[0].is_floating_point() or not args[0].dim():
            return op(*args, **kwargs)
        given = {each.name: each.default_value for each in op._schema.arguments} | kwargs
        given |= dict(zip((each.name for each in op._schema.arguments), args, strict=False))
        x, axis = args[0], given["dim"]
        order = self._order(x.movedim(axis, -1), descending=given.get("largest", given.get("descending")))
        order = order[..., : given.get("k")].movedim(-1, axis)
        return x.gather(axis, order), order

    def _order(self, keys: Tensor, *, descending: bool) -> Tensor:
        values, order = keys.sort(descending=descending, stable=True)
        if not keys.numel():
            return order
        sizes = values.abs().nan_to_num(0, 0)
        is_apart = values.diff().abs() > _NEAR * (sizes[..., 1:] + sizes.mean(-1, keepdim=True))
        runs = torch.nn.functional.pad(is_apart.cumsum(-1), (1, 0))
        starts, stops = (torch.searchsorted(runs, runs, right=right) for right in (False, True))
        self.longest = max(self.longest, int((stops - starts).max()))
        return order.gather(-1, starts + (torch.arange(keys.size(-1)) - starts + self._places) % (stops - starts))


def unsettled(job: Calls, sample: Sample) -> list[Tensor]:
    """For each output, true where another order of such scores gives another value."""
    masks, usual = [torch.zeros_like(x, dtype=torch.bool) for x in sample.outputs], job.outputs_for(sample.inputs)
    for places in range(1, _MOST_TURNS + 1):
        with _Turning(places) as turning:
            others: Sequence[Tensor] = job.outputs_for(sample.inputs)
        for mask, own, other in zip(masks, usual, others, strict=True):
            if mask.shape == own.shape == other.shape:
                mask |= ~own.isclose(other, 10 * _NEAR, 0, equal_nan=True) if own.is_floating_point() else own != other
        if places + 1 >= turning.longest:
            break
    return masks
