"""Record activations and expert routing from vLLM, and explore them in Jupyter.

>>> with lensvllm.capture(llm, "run.zarr") as trace:  # doctest: +SKIP
...     llm.generate(prompts)
>>> trace.plot.expert_utilization()                   # doctest: +SKIP
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lensvllm.errors import LensError, LensWarning

if TYPE_CHECKING:
    from lensvllm.experiments.check import check
    from lensvllm.experiments.collect import collect
    from lensvllm.recording.capture import capture
    from lensvllm.recording.describe import describe
    from lensvllm.trace import Trace, open_trace

__version__ = "0.1.0"
__all__ = [
    "LensError",
    "LensWarning",
    "Trace",
    "capture",
    "check",
    "collect",
    "describe",
    "open_trace",
]

# Every vLLM process imports this package, so the rest loads on first use.
_HOMES = {
    "Trace": "trace",
    "capture": "recording.capture",
    "check": "experiments.check",
    "collect": "experiments.collect",
    "describe": "recording.describe",
    "open_trace": "trace",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lensvllm' has no attribute {name!r}")
    return getattr(import_module(f"lensvllm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
