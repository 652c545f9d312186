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
_STREAMED_BYTES = 512 << 20
"""Far more than a processor's cache."""
_FEWEST_BYTES = 256 << 20
_WIDTH = 1 << 12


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
    # An engine may hold nearly all of the GPU.
    sides, shape = benchmark_sizes(sys.maxsize if device == "cpu" else torch.cuda.mem_get_info()[0])
    # Without instructions for 16 bits, a CPU's kernels convert to float32, whose peak then holds.
    flops = max(_product_rate(make, wait, sides) for make in makers)
    if device == "cpu":
        matrix, vector = np.ones(shape, np.float32), np.ones(_WIDTH, np.float32)
    else:
        torch.cuda.empty_cache()
        matrix, vector = torch.ones(shape, device=device), torch.ones(_WIDTH, device=device)
    seconds = min(_quickest(read, wait) for read in (lambda: matrix @ vector, matrix.sum))
    return {"hardware": found, "flops": flops, "bandwidth": matrix.nbytes / seconds}


def benchmark_sizes(free_bytes: int) -> tuple[list[int], tuple[int, int]]:
    """The sides of matrices to multiply, and the shape of one to read, in half of that memory."""
    if (room := free_bytes // 2) < _FEWEST_BYTES:
        raise MemoryError(f"only {free_bytes >> 20} MiB of the device are free")
    sides = [side for side in _SIDES if 3 * 4 * side**2 <= room]
    return sides, (min(_STREAMED_BYTES, room) // (4 * _WIDTH), _WIDTH)


def _product_rate(make: Callable[[int], Any], wait: Callable[[], None], sides: list[int]) -> float:
    best = 0.0
    for side in sides:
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
