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


def watch_module(
    undo: ExitStack,
    module: Any,
    before: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None,
    after: Callable[[Any], None] | None = None,
) -> None:
    """See a module's arguments and output."""
    if hasattr(module, "do_not_compile") or hasattr(module, "impl"):
        # vLLM's compile decorator calls forward() itself, so that torch's hooks never fire. Its
        # Transformers back end does the same to attention.
        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if before:
                before(args, kwargs)
            output = original(*args, **kwargs)
            if after:
                after(output)
            return output

        wrap(undo, module, "forward", forward)
        return
    if before:
        hook = module.register_forward_pre_hook(lambda _, a, k: before(a, k), with_kwargs=True)
        undo.callback(hook.remove)
    if after:
        undo.callback(module.register_forward_hook(lambda _, __, out: after(out)).remove)
