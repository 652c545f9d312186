"""The URLs of servers, and those that a block on a server gives to API clients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lensvllm.errors import UsageError


def is_url(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip()[:8].lower().startswith(("http://", "https://"))


class _NoServerError(UsageError, AttributeError):
    """So that tools which list an object's attributes pass over this one."""


class HasBaseUrl:
    """What a block yields."""

    _base_url: Callable[[dict[str, Any]], str] | None = None
    """Checks a request's options, and gives the URL that has them."""

    @property
    def base_url(self) -> str:
        """For a block on a server: the ``base_url`` of an OpenAI client whose requests it gets."""
        return self.base_url_with()

    def base_url_with(
        self,
        *,
        interventions: str | Iterable[str] | Mapping[str, float] | None = None,
        labels: Mapping[str, Any] | None = None,
        scores: bool = False,
    ) -> str:
        """A ``base_url`` whose requests have these options, for a client that cannot send any.

        Args:
            interventions: The names of those to apply, or a dict with a factor for each.
                Default: all.
            labels: Values to label each request with.
            scores: Have each reply carry its tokens' projections.
        """
        if self._base_url is None:
            raise _NoServerError(
                "Only what a block on a server yields has a base_url. Enter one with "
                "capture('http://host:8000') or intervene('http://host:8000', ...)."
            )
        return self._base_url({"interventions": interventions, "labels": labels, "scores": scores})
