"""Measuring each of a worker's steps: its work, its time on the device, memory and CPU use."""

from __future__ import annotations

import resource
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lensvllm.cost.work import attention_work
from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.worker.block import StepWatcher

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass
class _Step:
    work: list[tuple[int, int, int, int]]
    """For each request: its first position, its rows, its prompt's length, and its length."""
    began: float
    cpu_began: float
    events: Any = None
    ended: float = 0.0
    cpu_ended: float = 0.0
    peak_memory: int = 0


class StepMeter:
    """A step lasts from the runner's ``execute_model`` to the end of its sampling.

    Waiting for another pipeline stage is left out, so that the stages' times can be added up.
    """

    def __init__(self, watcher: StepWatcher, config: Any) -> None:
        self._watcher = watcher
        self._is_cuda = watcher.device.type == "cuda"
        self._window = config.model_config.get_sliding_window()
        self._samples = config.model_config.runner_type == "generate"
        self._steps: list[_Step] = []
        self._taken = 0
        self._epoch = time.perf_counter()

    def install(self, undo: ExitStack) -> None:
        """Before the watcher's own ``install``, so that it has read the schedule by then."""
        from vllm.distributed import get_pp_group

        runner = self._watcher.runner.runner
        wrap(undo, runner, "execute_model", self._execute)
        # In an earlier stage this only waits for the last stage's tokens.
        if hasattr(runner, "sample_tokens") and get_pp_group().is_last_rank:
            wrap(undo, runner, "sample_tokens", self._sample)

    def take(self) -> list[dict[str, Any]]:
        """The steps since the last call."""
        steps, first = self._steps, self._taken
        self._steps, self._taken = [], first + len(steps)
        return [{"step": first + i, **self._measures(step)} for i, step in enumerate(steps)]

    def _execute(self, original: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run") or not scheduled.total_num_scheduled_tokens:
            return original(scheduled, *args, **kwargs)
        for received in (*args, *kwargs.values()):
            if hasattr(received, "wait_for_comm"):
                received.wait_for_comm()
        self._watcher.attempt(self._begin, scheduled)
        return self._sample(original, scheduled, *args, **kwargs)

    def _sample(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if self._steps:
            self._watcher.attempt(self._end, self._steps[-1])
        return output

    def _begin(self, scheduled: Any) -> None:
        starts, requests = self._watcher.schedule.starts, self._watcher.schedule.requests
        # After preemption a request computes its output again, and samples only at the end of it.
        cached = scheduled.scheduled_cached_reqs
        outputs = dict(zip(cached.req_ids, cached.num_output_tokens, strict=True))
        lengths = {
            new.req_id: len(new.prefill_token_ids or ()) for new in scheduled.scheduled_new_reqs
        }
        work = []
        for name, count in scheduled.num_scheduled_tokens.items():
            prompt = requests[name].prompt_length if name in requests else 0
            length = lengths.get(name) or prompt + outputs.get(name, 0)
            work.append((starts[name], count, prompt, length))
        self._steps.append(step := _Step(work, time.perf_counter(), time.process_time()))
        if self._is_cuda:
            step.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            step.events[0].record()

    def _end(self, step: _Step) -> None:
        step.ended, step.cpu_ended = time.perf_counter(), time.process_time()
        if self._is_cuda:
            step.events[1].record()
            step.peak_memory = torch.cuda.max_memory_allocated(self._watcher.device)
        else:
            step.peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT

    def _measures(self, step: _Step) -> dict[str, Any]:
        seconds = wall = step.ended - step.began
        if step.events:
            step.events[1].synchronize()
            seconds = step.events[0].elapsed_time(step.events[1]) / 1000
        start, count, prompt, length = np.array(step.work, np.int64).T
        work = {
            "requests": len(count),
            "tokens": count.sum(),
            "prompt_tokens": np.clip(prompt - start, 0, count).sum(),
            "sampled": np.clip(start + count - length + 1, 0, count).sum() * self._samples,
            **{name: n.sum() for name, n in attention_work(start, count, self._window).items()},
        }
        return {name: int(value) for name, value in work.items()} | {
            "started": step.began - self._epoch,
            "seconds": seconds,
            "peak_memory": step.peak_memory,
            "cpu": (step.cpu_ended - step.cpu_began) / max(wall, 1e-9),
        }
