"""The file reference.pt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from unjit.converter.sources.loaded import Loaded
from unjit.converter.values import (
    Call,
    refreshed,
)
from unjit.converter.verify.comparison import (
    Tolerance,
)
from unjit.converter.verify.observing import Observation, Recording, Session

FORMAT = 1


@dataclass
class Reference:
    """The contents of reference.pt."""

    recording: Recording
    exact: bool  # whether the model must match the source bit for bit
    libraries: list[str]  # that the source needs for its custom ops

    def save(self, path: Path) -> None:
        calls = [{**call._asdict(), **vars(seen)} for call, seen in self.recording]
        with path.open("wb") as file:
            torch.save({"format": FORMAT, "calls": calls, "exact": self.exact, "libraries": self.libraries}, file)

    @classmethod
    def read(cls, path: Path) -> Reference:
        data = torch.load(path, weights_only=True)
        if data["format"] != FORMAT:
            raise ValueError(f"reference.pt has format {data['format']}, and this check reads format {FORMAT}")
        recording = [(Call(row.pop("method"), row.pop("args")), Observation(**row)) for row in data["calls"]]
        return cls(recording, data["exact"], data["libraries"])

    def allowance(self, asked: Tolerance) -> Tolerance | None:
        """What a check against the source allows: nothing, unless the model is inexact or a bound is given."""
        return None if self.exact and asked == Tolerance() else asked

    def record_afresh(self, load: Callable[[], Loaded]) -> Recording:
        """Make each recorded call with new values, or as it was if the source rejects those."""
        session, generator = Session(load), torch.Generator()
        generator.seed()
        for call, seen in self.recording:
            if seen.raised is None:
                session.attempt([refreshed(call, generator), call])
            elif (again := session.make(call)).raised:
                session.keep(call, again)
        return session.finish()
