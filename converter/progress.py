"""How a long operation says what it is doing."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

Progress: TypeAlias = Callable[[str], None]  # is told each step as it begins
T = TypeVar("T")
_BAR = 20  # characters


def silent(_step: str) -> None:
    pass


def counting(progress: Progress, step: str, items: Sequence[T]) -> Iterator[T]:
    """The items, with a bar behind the step's name."""
    for done, item in enumerate(items):
        progress(f"{step} [{'#' * (_BAR * done // len(items)):-<{_BAR}}] {done + 1}/{len(items)}")
        yield item
