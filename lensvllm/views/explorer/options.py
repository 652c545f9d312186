"""The explorer's options, spelled out once for ``trace.explore``, its panels and ``show``."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Focus:
    """Where the explorer looks. ``None`` lets it choose."""

    view: str | None = None
    layer: int | None = None
    column: int | None = None
    """An expert, a feature, a channel, or the place of another column of the heatmap."""
    by: str | None = None
    """A label, to colour each expert by the value that uses it most."""
    filters: Mapping[str, Any] = field(default_factory=dict)
    request: int | None = None
    page: int = 0
    token: tuple[int, int] | None = None
    """A request and a position."""
    head: int | None = None
    """The head whose attention colours the text."""
    search: str | re.Pattern[str] | None = None
    """What to find in the text, as for ``trace.search``."""

    @property
    def expert(self) -> int | None:
        """The ``column``, while the view is that of the experts."""
        return self.column if self.view == "experts" else None

    @property
    def feature(self) -> int | None:
        """The ``column``, while the view is that of an SAE's features."""
        return self.column if str(self.view).endswith(" features") else None


@dataclass(frozen=True, kw_only=True)
class PanelOptions(Focus):
    """``expert``, ``channel`` and ``feature`` each choose a view and its column."""

    expert: int | None = None
    channel: int | None = None
    feature: int | None = None


@dataclass(frozen=True, kw_only=True)
class ExploreOptions(PanelOptions):
    panels: str | Sequence[str] | None = None
    color: Any = None
    beside: Any = None


def takes_options(
    options: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Give a method these options as its signature, for type checkers and for Jupyter's help.

    The method gets only those that were passed, so it can tell ``request=None`` from no change.
    """

    def declare(method: Any) -> Any:
        own = inspect.signature(method)
        parameters = [own.parameters["self"], *inspect.signature(options).parameters.values()]
        method.__signature__ = own.replace(parameters=parameters)
        return method

    return declare
