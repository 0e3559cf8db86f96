"""What a lowering or a writer cannot express."""

from __future__ import annotations

from typing import Any

READS_VALUES = "Python code that depends on the values in a tensor"
SIZED_BY_VALUES = "a size that depends on the values in a tensor"


class Limit(Exception):
    """The message says which case of an op is missing, and whoever catches it says where.

    `free` has the numbers that depend on free sizes, if the op could be expressed with those fixed.
    """

    def __init__(self, case: str = "", *free: Any) -> None:
        super().__init__(case)
        self.free = free
