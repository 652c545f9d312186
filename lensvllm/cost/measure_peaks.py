"""Measuring a device's peak FLOP/s and memory bandwidth. ``peaks.py`` runs this as a script."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from lensvllm.cost.hardware import hardware_name

_SECONDS = 0.4
_LONGEST_CALL = 0.1
_SIDES = (512, 1024, 2048, 4096, 8192)
# 512 MiB of float32, to be far larger than a processor's cache.
_STREAMED = (1 << 15, 1 << 12)


def measure(device: str, dtype: str, hardware: str) -> dict[str, Any]:
    """Nothing is measured if this machine's device is not the named ``hardware``."""
    if (found := hardware_name(device)) != hardware:
        return {"hardware": found}
    # An engine in the parent process may have bound it to one core. BLAS looks when it loads.
    with suppress(AttributeError, OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    import numpy as np

    random, makers = np.random.default_rng(0), []
    if device == "cpu":
        makers.append(lambda side: random.random((side, side), np.float32))
    if device != "cpu" or (dtype != "float32" and find_spec("torch")):
        import torch

        options = {"device": device, "dtype": getattr(torch, dtype)}
        # On constant operands a GPU draws less power, and runs faster than on real ones.
        makers.append(lambda side: torch.randn(side, side, **options))
    wait = (lambda: None) if device == "cpu" else torch.cuda.synchronize
    # Without instructions for 16 bits, a CPU's kernels convert to float32, whose peak then holds.
    flops = max(_product_rate(make, wait) for make in makers)
    if device == "cpu":
        matrix, vector = np.ones(_STREAMED, np.float32), np.ones(_STREAMED[1], np.float32)
    else:
        matrix, vector = (torch.ones(shape, device=device) for shape in (_STREAMED, _STREAMED[1]))
    seconds = min(_quickest(read, wait) for read in (lambda: matrix @ vector, matrix.sum))
    return {"hardware": found, "flops": flops, "bandwidth": matrix.nbytes / seconds}


def _product_rate(make: Callable[[int], Any], wait: Callable[[], None]) -> float:
    best = 0.0
    for side in _SIDES:
        left, right = make(side), make(side)
        seconds = _quickest(lambda: left @ right.T, wait, _SECONDS / 2)  # noqa: B023
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONGEST_CALL:
            break
    return best


def _quickest(call: Callable[[], Any], wait: Callable[[], None], budget: float = _SECONDS) -> float:
    """The seconds that a call takes at best."""
    times: list[float] = []
    repeats, deadline = 1, time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        wait()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        times.append((time.perf_counter() - began) / repeats)
        # Short calls go out in a row, or the wait for the device would be much of their time.
        repeats = max(1, min(int(0.005 / times[-1]), 100))
    return min(times)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
