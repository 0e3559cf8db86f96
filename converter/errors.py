"""The errors that a user can meet. Each carries the contract's exit status."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unjit.converter.results import Conversion, Export


class UnjitError(Exception):
    """The base of all that unjit raises on purpose. `details` say where, and what to do next."""

    exit_status = 70

    def __init__(self, message: str, *details: str) -> None:
        super().__init__(message, *details)
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.details])


class InputError(UnjitError):
    """Bad usage, or a file that cannot be read or written."""

    exit_status = 2


class NotInstalledError(InputError):
    """A target's runtime is missing, or too old."""


class UnsupportedError(UnjitError):
    """A valid model that unjit cannot convert."""

    exit_status = 3

    @classmethod
    def listing(cls, obstacles: Sequence[tuple[str, str]]) -> UnsupportedError:
        """One error for all the (construct, module) pairs that stand in the way."""
        lines = [f"{construct} in {module}" for construct, module in dict.fromkeys(obstacles)]
        things = "one construct" if len(lines) == 1 else f"{len(lines)} constructs"
        return cls(f"the model uses {things} that unjit cannot convert", *lines)


class MismatchError(UnjitError):
    """The generated model differs from its source. `conversion` says how, and where the result was left."""

    exit_status = 1

    def __init__(self, conversion: Conversion) -> None:
        differences = conversion.verdict.differences if conversion.verdict else []
        super().__init__(
            f"the result in {conversion.folder} differs from {conversion.source}", *differences, *conversion.advice
        )
        self.conversion = conversion


class TargetError(UnjitError):
    """A target failed. The Python result and the other targets are in place, and `conversion` has them all."""

    def __init__(self, conversion: Conversion | Export) -> None:
        failed = [target for target in conversion.targets if not target]
        problems = [f"{target.name}: {problem}" for target in failed for problem in target.problems]
        super().__init__(f"{conversion.folder} was written without {', '.join(t.name for t in failed)}", *problems)
        self.conversion: Any = conversion
        self.exit_status = min(TARGET_STATUSES[target.status] for target in failed)


def place_of_bug(error: Exception) -> str:
    """The last line of unjit's own code that the error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if {"converter", "passes"} & set(Path(frame.filename).parts)][-1]
    return f"at {Path(ours.filename).name}, line {ours.lineno}, in {ours.name}"


TARGET_STATUSES = {"failed": 1, "not installed": 2, "unsupported": 3, "a bug in unjit": 70}
