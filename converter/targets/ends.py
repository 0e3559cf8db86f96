"""Where a target starts and ends, if that is not where the model does: `--until`, `--fix` and `--image`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unjit.converter.errors import InputError
from unjit.converter.targets.results import Image
from unjit.converter.wording import counted, listed

_KNOWN_IMAGES = {"imagenet": "0.485,0.456,0.406/0.229,0.224,0.225", "unit": "0/1", "signed": "0.5/0.5"}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_LIST = rf"[(\[]?\s*({_NUMBER}(?:\s*,\s*{_NUMBER})*)\s*[)\]]?"


def parsed_image(text: str) -> Image:
    """Parse `MEAN/STD` or `mean=MEAN,std=STD`.

    The numbers are for pixels from 0 to 1, or from 0 to 255 if any number is above 1.
    """
    spec = text.strip().lower()
    if spec == "bytes":
        return Image([0.0], [1.0])
    found = re.fullmatch(
        rf"(?:mean\s*=\s*)?{_LIST}\s*(?:[/;:]|[/;:,\s]\s*std\s*=)\s*{_LIST}", _KNOWN_IMAGES.get(spec, spec)
    )
    mean, deviation = (
        [float(number) for number in part.split(",")] for part in (found.groups() if found else ("0", "0"))
    )
    if not all(deviation) or len({len(mean), len(deviation)} - {1}) > 1:
        raise InputError(
            f"--image {text} is not a mean and a deviation other than zero",
            "Write 0.5/0.5, or one number for each channel: 0.485,0.456,0.406/0.229,0.224,0.225.",
            f"Or name a preset: {', '.join(_KNOWN_IMAGES)}, or bytes for a model that takes 0 to 255.",
        )
    unit, count = 1 if max(map(abs, mean + deviation)) > 1 else 255, max(len(mean), len(deviation))
    return Image(*([number * unit for number in each] * (count // len(each)) for each in (mean, deviation)))


def fits_image(image: Image, x: Tensor) -> bool:
    channels = (1, 3, 4) if len(image.mean) == 1 else (len(image.mean),)
    return x.dtype == torch.float32 and x.dim() in (3, 4) and x.size(-3) in channels


def to_pixels(image: Image, x: Tensor) -> Tensor:
    pixels = x.movedim(-3, -1) * torch.tensor(image.deviation) + torch.tensor(image.mean)
    return pixels.nan_to_num().round().clamp(0, 255).to(torch.uint8).contiguous()


def from_pixels(image: Image, pixels: Tensor) -> Tensor:
    mean, deviation = (torch.tensor(each).view(-1, 1, 1) for each in (image.mean, image.deviation))
    x = pixels.movedim(-1, -3).float()
    x = x - mean if any(image.mean) else x
    return (x * deviation.reciprocal() if set(image.deviation) != {1} else x).contiguous()


class Reached(Exception):
    """The module at which a target ends has given its output."""

    def __init__(self, output: Any) -> None:
        self.output = output


@contextmanager
def after_each_module(model: nn.Module, note: Callable[[str, Any], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda _, __, output, path=path: note(path, output)))
        yield


def require_one_call(until: str, finished: Sequence[str]) -> None:
    """`finished` has the modules of model.py, in the order in which their calls end."""
    calls = Counter(path for path in finished if path)
    if calls[until] > 1:
        raise InputError(
            f"--until {until} is ambiguous, since that module has {counted(calls[until], 'call')}",
            "Name the module around it, or one inside it.",
        )
    if not calls[until]:
        parent = max(("", *(path for path in calls if until.startswith(f"{path}."))), key=len)
        near = [path for path in calls if path.startswith(parent)]
        near = [path for path in near if path != parent and path.count(".") <= parent.count(".") + bool(parent)] or near
        raise InputError(
            f"the model calls no module {until}",
            f"It calls: {listed(near, 12)}"
            if near
            else "It calls no submodules at all, as happens with --flat or a frozen file.",
        )
