"""The torch operator that stands for a tap in compiled code.

The compiler cannot see into it, so what it does can change with no new compilation. A CUDA graph
keeps what it did while the graph was captured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

Handler = Callable[[int, list[torch.Tensor]], None]
"""Takes a tap's number and its tensors, which it may change in place."""

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def _run(tensors: list[torch.Tensor], number: int) -> None:
    if handler := _handler.get():
        handler(number, tensors)


# torch.library.custom_op would add several layers of Python to every call.
_library = torch.library.Library("lensvllm", "DEF")
_library.define("tap(Tensor(a!)[] tensors, int number) -> ()")
_library.impl("tap", _run, "CompositeExplicitAutograd")
torch.library.register_fake("lensvllm::tap", lambda tensors, number: None, lib=_library)


def call_tap(number: int, *tensors: torch.Tensor) -> None:
    torch.ops.lensvllm.tap.default(list(tensors), number)


@contextmanager
def taps_calling(handler: Handler) -> Iterator[None]:
    """Outside this, the operator does nothing."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
