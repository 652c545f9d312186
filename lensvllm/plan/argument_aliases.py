"""Arguments that have two names, such as ``layer=`` and ``layers=``."""

from __future__ import annotations

from enum import Enum
from typing import Any, TypeVar

from lensvllm.errors import UsageError

T = TypeVar("T")


class _Default(Enum):
    NOT_GIVEN = "not given"


NOT_GIVEN: Any = _Default.NOT_GIVEN
"""The default of an argument's second name. It is not ``None``, which means all layers."""


def one_spelling(value: T, alias: T, name: str = "layer", default: Any = None) -> T:
    """The value that came under either name. ``name`` is the singular one."""
    if alias is NOT_GIVEN:
        return value
    if value is not default:
        raise UsageError(f"{name}= and {name}s= are two names for one argument. Give only one.")
    return alias
