"""Large numbers for people to read."""

from __future__ import annotations

import math


def format_amount(amount: float, unit: str) -> str:
    """
    >>> format_amount(1.234e13, "FLOP/s"), format_amount(999.9, "B"), format_amount(math.nan, "B")
    ('12.3 TFLOP/s', '1 kB', 'unknown')
    """
    return _scaled(amount, [f" {prefix}{unit}" for prefix in ("", *"kMGTPE")])


def format_bytes(count: float) -> str:
    return format_amount(count, "B")


def format_parameters(count: float) -> str:
    """
    >>> format_parameters(46_702_792_704)
    '46.7B'
    """
    return _scaled(count, ["", *"KMBT"])


def _scaled(amount: float, endings: list[str]) -> str:
    if math.isnan(amount):
        return "unknown"
    while amount >= 999.5 and len(endings) > 1:
        amount, endings = amount / 1000, endings[1:]
    return f"{amount:.3g}{endings[0]}"
