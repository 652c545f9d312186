"""Changing vLLM's objects so that one ``ExitStack`` can take every change back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lensvllm.errors import UnsupportedError

SUPPORTED = "0.32 to 0.35"


def require(owner: Any, *paths: str) -> None:
    """Raise unless each dotted attribute exists, naming all that do not."""
    missing = []
    for path in paths:
        found = owner
        try:
            for name in path.split("."):
                found = getattr(found, name)
        except AttributeError:
            missing.append(f"{type(owner).__name__}.{path}")
    if missing:
        import vllm

        raise UnsupportedError(
            f"lensvllm needs {', '.join(missing)}, which vLLM {vllm.__version__} does not have. "
            f"Install vLLM {SUPPORTED}, or a newer lensvllm."
        )


def patch(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute on one instance; undoing leaves its ``__dict__`` as it was."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of a method through ``wrapper(original, *args, **kwargs)``."""
    patch(undo, owner, name, partial(wrapper, getattr(owner, name)))
