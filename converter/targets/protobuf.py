"""Protobuf's wire format, for a schema that has no package, and for weights that are not to be copied."""

from __future__ import annotations

import struct
from typing import Any


def message(*fields: tuple[int, Any]) -> bytes:
    """Each field is its number and its value. A list is a repeated field."""
    parts = []
    for number, values in fields:
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(number << 3), _varint(value)]
            elif isinstance(value, float):
                parts += [_varint(number << 3 | 5), struct.pack("<f", value)]
            else:
                data = value.encode() if isinstance(value, str) else value
                parts += [heading(number, len(data)), data]
    return b"".join(parts)


def heading(number: int, length: int) -> bytes:
    """The tag and length that precede a field of `length` bytes."""
    return _varint(number << 3 | 2) + _varint(length)


def _varint(number: int) -> bytes:
    number %= 1 << 64
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])
