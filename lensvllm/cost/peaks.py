"""The peaks that a run is held against: given, or measured on the hardware that it ran on."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from lensvllm.cost.hardware import hardware_name
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import is_real, plain, short

_PATIENCE = 120
_THREAD_SETTINGS = ("OMP_", "GOMP_", "KMP_", "MKL_NUM_", "OPENBLAS_NUM_")
_SMALLEST_PEAK = 1e6


class NoPeaksError(Exception):
    """Says why the peaks cannot be measured here."""


def given_peak(name: str, value: Any, example: str) -> float | None:
    if value is None:
        return None
    if not is_real(value := plain(value)) or not _SMALLEST_PEAK <= value <= sys.float_info.max:
        raise UsageError(
            f"{name}={short(value)} must be one device's peak a second, with no prefix such as "
            f"tera: {example}. Leave it out to have it measured."
        )
    return float(value)


@cache
def measured_peaks(device: str, hardware: str | None, dtype: str) -> tuple[float, float]:
    """FLOP/s and bytes/s, if this machine has the ``hardware`` that a trace names."""
    if not hardware:
        raise NoPeaksError(f"the trace does not say which {device} device it ran on")
    if device == "cpu":
        found = {"hardware": hardware_name(device)}
        found = _run_benchmark(device, dtype, hardware) if found["hardware"] == hardware else found
    else:
        found = _run_benchmark(device, dtype, hardware) if find_spec("torch") else {"hardware": ""}
    if found["hardware"] != hardware:
        here = found["hardware"] or f"no {device} device that torch can use"
        raise NoPeaksError(f"the trace ran on {hardware}, and this machine has {here}")
    return float(found["flops"]), float(found["bandwidth"])


def _run_benchmark(*arguments: str) -> dict[str, Any]:
    # In this process, CUDA would keep memory for good, and no engine could be forked afterwards.
    command = [sys.executable, "-P", "-m", "lensvllm.cost.measure_peaks", *arguments]
    env = {name: v for name, v in os.environ.items() if not name.startswith(_THREAD_SETTINGS)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE, env=env)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise NoPeaksError(f"the benchmark did not finish ({type(error).__name__})") from None
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise NoPeaksError(f"the benchmark failed ({reason[:200]})")
    return dict(json.loads(done.stdout.strip().rpartition("\n")[2]))
