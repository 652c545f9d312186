"""What lensvllm raises and warns on purpose."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

_NOT_THE_USER = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
_KEPT_OF_EACH_END = 900
_said: ContextVar[set[str] | None] = ContextVar("said", default=None)
postponed_warnings: ContextVar[list[str] | None] = ContextVar("postponed", default=None)
"""Set in a thread that has no line of the user's, to collect its warnings for one that has."""


class LensError(Exception):
    """The base of every error that lensvllm raises on purpose.

    >>> issubclass(StoreExistsError, LensError)
    True
    """


class UsageError(LensError, ValueError):
    """An argument, or the order of calls, is wrong."""

    def __init__(self, message: str = "") -> None:
        # A message may quote what the user passed. Its start names that, and its end the fix.
        if len(message) > 2 * _KEPT_OF_EACH_END:
            message = f"{message[:_KEPT_OF_EACH_END]} [...] {message[-_KEPT_OF_EACH_END:]}"
        super().__init__(message)


class WrongTypeError(UsageError, TypeError):
    """An argument is the wrong kind of object."""


class NoSuchRequestError(LensError, IndexError):
    """A trace was indexed past its requests."""


class NoSuchFeaturesError(UsageError, KeyError):
    """``trace.features`` has no such name."""

    __str__ = UsageError.__str__


class UnsupportedError(UsageError):
    """This model, engine setting or call cannot be recorded correctly."""


class EngineError(LensError, RuntimeError):
    """The workers cannot be reached, or did not deliver the rows that they should have."""


class ServerError(EngineError):
    """A server cannot be reached, or does not answer as one with lensvllm does."""


class AccessError(ServerError):
    """A server's API key, or a block's secret, is missing or wrong."""


class BlockEndedError(ServerError):
    """A block on a server has been left, has failed or has lost its lease."""


class ServerBusyError(ServerError):
    """A server is at one of its limits. The same call may succeed later."""


class TooLargeError(UsageError):
    """A block or a request is larger than a server takes."""


class HookError(LensError, RuntimeError):
    """A ``Hook``'s function raised, or returned the wrong thing."""

    def __init__(self, message: str, frames: Iterable[list[Any]] = ()) -> None:
        super().__init__(message)
        self.frames = list(frames)
        """The function's own traceback: file, line and name."""


class StoreError(LensError, OSError):
    """A store cannot be read or written."""


class StoreExistsError(StoreError, FileExistsError):
    """Something already lies where a new store should go."""


class StoreNotFoundError(StoreError, FileNotFoundError):
    """There is no trace at the given place."""


class StorePermissionError(StoreError, PermissionError):
    """A store's place is not writable."""


class DamagedStoreError(StoreError):
    """Part of a store is missing, corrupt or was replaced."""


class DiskFullError(StoreError):
    """Going on would fill the disk."""


class LensWarning(UserWarning):
    """The category of every warning that lensvllm gives.

    >>> warnings.simplefilter("error", LensWarning)
    """


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package, or in vLLM, the call is."""
    if (said := _said.get()) is not None:
        if message in said:
            return
        said.add(message)
    if (postponed := postponed_warnings.get()) is not None:
        postponed.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and not _is_the_users(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LensWarning, stacklevel=level)


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """For a job of several blocks, each of which would say the same. It decorates, too."""
    token = _said.set(set())
    try:
        yield
    finally:
        _said.reset(token)


def _is_the_users(frame: FrameType) -> bool:
    in_vllm = str(frame.f_globals.get("__name__")).startswith("vllm.")
    return not (in_vllm or frame.f_code.co_filename.startswith(_NOT_THE_USER))


def first_sentence(error: BaseException) -> str:
    return str(error).split(". ")[0].rstrip(".")


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the closest choice; or nothing."""
    if not isinstance(word, str) or len(word) > 200:
        return ""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""
