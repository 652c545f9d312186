"""Marking a request as a capture's own. Workers record no other request."""

from __future__ import annotations

import copy
import secrets
from typing import Any

_KEY = "lensvllm"


def mark_request(request: Any, mark: str) -> None:
    """Mark an ``EngineCoreRequest``, and keep it apart from the prefix cache."""
    # The parameters may be the user's own object, or shared with other samples.
    params = copy.copy(request.params)
    extras = _extras_name(params)
    setattr(params, extras, {**(getattr(params, extras) or {}), _KEY: mark})
    # A cache hit would skip rows, and what eager code computed must not serve anyone else.
    params.skip_reading_prefix_cache = True
    request.cache_salt = secrets.token_hex(16)
    if request.sampling_params is not None:
        request.sampling_params = params
    else:
        request.pooling_params = params


def mark_of(params: Any) -> Any:
    return (getattr(params, _extras_name(params), None) or {}).get(_KEY)


def _extras_name(params: Any) -> str:
    return "extra_args" if hasattr(params, "extra_args") else "extra_kwargs"
