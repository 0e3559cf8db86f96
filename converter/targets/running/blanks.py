"""What `frame.py` needs of the rest of a script. `script.py` puts the real ones in their place."""

from collections.abc import Callable
from typing import Any

INPUTS: list[dict[str, Any]]
OUTPUTS: list[dict[str, Any]]
COUNTS: list[dict[str, Any]]
ALARMS: list[dict[str, Any]]
CONDITIONS: list[str]
FORMULAS: dict[str, str]
SETTINGS: dict[str, bool]
start: Callable[..., Any]  # loads the files, and returns a function from the runtime's arrays to a list of them
