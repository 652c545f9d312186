"""The one method by which a client reaches workers, and how errors come back from it.

An exception on one rank would leave the other ranks' replies unread, so errors travel as values.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Any

from lensvllm import errors
from lensvllm.errors import EngineError, HookError, LensError

METHOD = "lensvllm_call"


class EngineLostError(EngineError):
    """vLLM itself failed."""


def lost_engine(error: Exception) -> EngineLostError:
    return EngineLostError(
        f"vLLM's engine failed ({type(error).__name__}: {error}). If a worker has died, its "
        "log says why, and the LLM must be built again."
    )


def block_failure(error: Exception, what: str = "The block") -> EngineError:
    """For an error that nothing expected, where a block's users must hear of it."""
    failure = EngineError(f"{what} failed with {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


def as_value(error: Exception) -> dict[str, Any]:
    frames = {"frames": error.frames} if isinstance(error, HookError) else {}
    return {
        **frames,
        "error": str(error),
        "kind": type(error).__name__,
        "traceback": "".join(traceback.format_exception(error)),
    }


def unwrap(reply: dict[str, Any], who: str) -> Any:
    if "error" in reply:
        raise worker_error(reply, who)
    return reply["value"]


def unwrap_each(replies: Iterable[dict[str, Any]]) -> list[Any]:
    return [unwrap(reply, f"Worker {rank}") for rank, reply in enumerate(replies)]


def first_fault(faults: Iterable[dict[str, Any] | None]) -> LensError | None:
    """From each worker's, by rank."""
    found = ((rank, fault) for rank, fault in enumerate(faults) if fault)
    return next((worker_error(f, f"Recording in worker {rank}") for rank, f in found), None)


def worker_error(report: dict[str, Any], who: str) -> LensError:
    """The error that a worker sent as a value."""
    kind = getattr(errors, report["kind"], None)
    if frames := report.get("frames"):
        # Only this process has the source of a notebook's cells.
        lines = traceback.format_list([traceback.FrameSummary(*frame) for frame in frames])
        return HookError(f"{report['error']}\n{''.join(lines).rstrip()}")
    if isinstance(kind, type) and issubclass(kind, LensError):
        return kind(report["error"])
    error = EngineError(f"{who} failed with {report['kind']}: {report['error']}")
    error.__cause__ = RuntimeError(f"\n{report['traceback']}")
    return error
