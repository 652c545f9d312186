"""Reading the values of command-line flags. It imports little, so that help is instant."""

from __future__ import annotations

import argparse
from typing import Any


def layers_flag(text: str) -> Any:
    """
    >>> layers_flag("0,6,-1"), layers_flag("4:12:2"), layers_flag("all")
    ([0, 6, -1], slice(4, 12, 2), slice(None, None, None))
    """
    try:
        if text == "all":
            return slice(None)
        if ":" in text:
            return slice(*(int(end) if end else None for end in text.split(":")))
        return [int(number) for number in text.split(",")]
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list such as 0,6,-1, a slice such as 4:12:2, or all"
        ) from None
