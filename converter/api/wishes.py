"""The options that are about targets, checked before anything takes time."""

from __future__ import annotations

import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import Example
from unjit.converter.results import Options
from unjit.converter.sources.interface import Source
from unjit.converter.targets import OPSETS
from unjit.converter.targets.ends import parsed_image
from unjit.converter.targets.order import Order
from unjit.converter.targets.results import Ends, Precision


def require_choice(what: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise InputError(f"{what} is one of {', '.join(choices)}, not {given!r}")


@dataclass
class Wish:
    names: Sequence[str]
    precision: Precision = "fp32"
    opset: int | None = None
    until: str | None = None
    fix: Sequence[str] = ()
    image: str | None = None

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, typing.get_args(Precision))
        if self.precision != "fp32" and not self.names:
            raise InputError("--precision applies to targets, and no target is given", "Add one with --to.")
        for flag in ("until", "fix", "image"):
            if getattr(self, flag) and not self.names:
                raise InputError(f"--{flag} applies only to targets, and no target is given", "Add one with --to.")
        if self.opset is not None and "onnx" not in self.names:
            raise InputError("--opset applies to an ONNX file, and none is being written", "Add --to onnx.")
        if self.opset is not None and self.opset not in OPSETS:
            raise InputError(f"the opset is a whole number from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset!r}")
        self._image = None if self.image is None else parsed_image(self.image)

    def require_examples(self, examples: Sequence[Example]) -> None:
        count = len(_real(examples))
        if self.precision == "int8" and count < 2:
            raise InputError(
                f"--precision int8 is calibrated and judged on real inputs, and {('none', 'one')[count]} is given",
                "Save each call as a file, with torch.save((x,), 'calls/0.pt') or np.save, and add: --example calls",
                "Give at least two, and a hundred if you can. Scale them as your app will.",
            )

    def order(
        self,
        source: Source,
        examples: Sequence[Example],
        options: Options,
        given: Mapping[str, Sequence[Any]],
        *,
        force: bool = False,
        verb: str = "convert",
    ) -> Order:
        """`given` has the values of the command's other options, by their flags."""
        parameters = source.methods["forward"].parameters if "forward" in source.methods else ()
        own = dict(
            zip(source.port_names[0] if source.port_names else (), (each.name for each in parameters), strict=False)
        )
        ends, calls = (
            Ends(self.until or None, [own.get(name, name) for name in self.fix], self._image),
            [each.call for each in examples],
        )
        command = self.command(source, options, given, force=force, verb=verb)
        return Order(
            source, calls, options, self.precision, self.opset, ends, [each.call for each in _real(examples)], command
        )

    def command(
        self,
        source: Source,
        options: Options,
        given: Mapping[str, Sequence[Any]],
        *,
        force: bool,
        verb: str = "convert",
    ) -> list[str]:
        converts = verb == "convert"
        valued = {
            **given,
            "--load": options.libraries * converts,
            "--optimize": [options.optimize] * (converts and options.optimize != "exact"),
            "--precision": [self.precision] * (self.precision != "fp32"),
            "--fix": self.fix,
            "--image": list(filter(None, [self.image])),
        }
        if not all(isinstance(value, str | os.PathLike) for values in valued.values() for value in values):
            return []
        switches = {"--flat": converts and options.flat, "--static": options.static, "--force": force}
        words = [word for flag, values in valued.items() for value in values for word in (flag, os.fspath(value))]
        return ["unjit", verb, str(source.path), *words, *(flag for flag, is_on in switches.items() if is_on)]


def _real(examples: Sequence[Example]) -> list[Example]:
    return [each for each in examples if each.is_given and not each.is_made_up and each.call.method == "forward"]
