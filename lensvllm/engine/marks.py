"""Marking a request as a capture's own. Workers record no other request."""

from __future__ import annotations

import copy
import secrets
from typing import Any

from lensvllm.plan.edits import EditRun

_KEY, _AIM = "lensvllm", "lensvllm_aim"


def mark_request(request: Any, mark: str, aim: tuple[int, list[EditRun]] | None = None) -> None:
    """Mark an ``EngineCoreRequest``, and keep it apart from the prefix cache.

    ``aim`` is the request's number, and the rows that interventions change.
    """
    # The parameters may be the user's own object, or shared with other samples.
    params = copy.copy(request.params)
    extras = _extras_name(params)
    setattr(params, extras, {**(getattr(params, extras) or {}), _KEY: mark, _AIM: aim})
    # A cache hit would skip rows, and what was changed or computed eagerly must serve no other.
    params.skip_reading_prefix_cache = True
    request.cache_salt = secrets.token_hex(16)
    if request.sampling_params is not None:
        request.sampling_params = params
    else:
        request.pooling_params = params


def mark_of(params: Any) -> Any:
    return (getattr(params, _extras_name(params), None) or {}).get(_KEY)


def aim_of(params: Any) -> tuple[int, list[EditRun]]:
    return getattr(params, _extras_name(params))[_AIM] or (-1, [])


def _extras_name(params: Any) -> str:
    return "extra_args" if hasattr(params, "extra_args") else "extra_kwargs"
