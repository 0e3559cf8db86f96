"""Numbers and names as messages give them."""

from __future__ import annotations

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def listed(items: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def in_units(amount: float, unit: str = "B") -> str:
    """2_200_000 is `2.2 MB`."""
    for power, prefix in reversed(list(enumerate("kMGTP", 1))):
        if amount >= 1000**power:
            return f"{amount / 1000**power:,.1f} {prefix}{unit}"
    return f"{amount:.0f} {unit}".rstrip()
