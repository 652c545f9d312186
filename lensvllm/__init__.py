"""Record activations and expert routing from vLLM, and explore them in Jupyter.

>>> with lensvllm.capture(llm, "run.zarr") as trace:  # doctest: +SKIP
...     llm.generate(prompts)
>>> trace.plot.expert_utilization()                   # doctest: +SKIP
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lensvllm.errors import LensError as LensError
from lensvllm.errors import LensWarning as LensWarning

if TYPE_CHECKING:
    from lensvllm.cost.estimate import estimate_cost as estimate_cost
    from lensvllm.experiments.batch_sensitivity import batch_sensitivity as batch_sensitivity
    from lensvllm.experiments.check import check as check
    from lensvllm.experiments.collect import collect as collect
    from lensvllm.experiments.compare import compare as compare
    from lensvllm.experiments.knock_out import knock_out as knock_out
    from lensvllm.experiments.patching_sweep import patching_sweep as patching_sweep
    from lensvllm.experiments.replay import replay as replay
    from lensvllm.plan.interventions import Ablate as Ablate
    from lensvllm.plan.interventions import BiasRouter as BiasRouter
    from lensvllm.plan.interventions import ForceRouting as ForceRouting
    from lensvllm.plan.interventions import Hook as Hook
    from lensvllm.plan.interventions import MaskExperts as MaskExperts
    from lensvllm.plan.interventions import Patch as Patch
    from lensvllm.plan.interventions import ScaleExperts as ScaleExperts
    from lensvllm.plan.interventions import Steer as Steer
    from lensvllm.recording.capture import capture as capture
    from lensvllm.recording.describe import describe as describe
    from lensvllm.recording.intervene import intervene as intervene
    from lensvllm.recording.ranges import activation_ranges as activation_ranges
    from lensvllm.recording.ranges import open_ranges as open_ranges
    from lensvllm.recording.unembed import unembed as unembed
    from lensvllm.trace import Trace as Trace
    from lensvllm.trace import open_trace as open_trace

__version__ = "0.1.0"

# Every vLLM process imports this package, so the rest loads on first use.
_HOMES = {
    "Ablate": "plan.interventions",
    "BiasRouter": "plan.interventions",
    "ForceRouting": "plan.interventions",
    "Hook": "plan.interventions",
    "MaskExperts": "plan.interventions",
    "Patch": "plan.interventions",
    "ScaleExperts": "plan.interventions",
    "Steer": "plan.interventions",
    "Trace": "trace",
    "activation_ranges": "recording.ranges",
    "batch_sensitivity": "experiments.batch_sensitivity",
    "capture": "recording.capture",
    "check": "experiments.check",
    "collect": "experiments.collect",
    "compare": "experiments.compare",
    "describe": "recording.describe",
    "estimate_cost": "cost.estimate",
    "intervene": "recording.intervene",
    "knock_out": "experiments.knock_out",
    "open_ranges": "recording.ranges",
    "open_trace": "trace",
    "patching_sweep": "experiments.patching_sweep",
    "replay": "experiments.replay",
    "unembed": "recording.unembed",
}
__all__ = ["LensError", "LensWarning", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "reference":
        return import_module("lensvllm.reference")
    if name not in _HOMES:
        raise AttributeError(f"module 'lensvllm' has no attribute {name!r}")
    return getattr(import_module(f"lensvllm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
