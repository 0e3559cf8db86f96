"""What a lowering or a writer cannot express."""

from __future__ import annotations

from typing import Any

READS_VALUES = "Python code that depends on the values in a tensor"
SIZED_BY_VALUES = "a size that depends on the values in a tensor"


class Limit(Exception):
    """Raised for a case of an op that cannot be expressed. The code that catches it adds the op and the module.

    The message names the case. If fixing some free sizes would solve it, `free` holds the numbers that depend on them.
    """

    def __init__(self, case: str = "", *free: Any) -> None:
        super().__init__(case)
        self.free = free
