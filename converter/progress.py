"""How a long operation says what it is doing."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str], None]  # is told each step as it begins


def silent(_step: str) -> None:
    pass
