"""Measuring each of a worker's steps: its work, its time on the device, memory and CPU use."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lensvllm.cost.work import attention_work
from lensvllm.engine.worker.scheduled_rows import Schedule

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

    def __init__(self, schedule: Schedule, device: torch.device, config: Any) -> None:
        self._schedule, self._device = schedule, device
        self._is_cuda = device.type == "cuda"
        self._window = config.model_config.get_sliding_window()
        self._samples = config.model_config.runner_type == "generate"
        self._steps: list[_Step] = []
        self._taken = 0
        self._epoch = time.perf_counter()

    def take(self) -> list[dict[str, Any]]:
        """The steps since the last call."""
        steps, first = self._steps, self._taken
        self._steps, self._taken = [], first + len(steps)
        return [{"step": first + i, **self._measures(step)} for i, step in enumerate(steps)]

    def begin(self, scheduled: Any, inputs: Iterable[Any]) -> None:
        """``inputs`` are the runner's other arguments, among them an earlier stage's tensors."""
        for received in inputs:
            if hasattr(received, "wait_for_comm"):
                received.wait_for_comm()
        starts, prompts = self._schedule.starts, self._schedule.prompt_lengths
        # After preemption a request computes its output again, and samples only at the end of it.
        cached = scheduled.scheduled_cached_reqs
        outputs = dict(zip(cached.req_ids, cached.num_output_tokens, strict=True))
        lengths = {
            new.req_id: len(new.prefill_token_ids or ()) for new in scheduled.scheduled_new_reqs
        }
        work = []
        for name, count in scheduled.num_scheduled_tokens.items():
            prompt = prompts.get(name, 0)
            length = lengths.get(name) or prompt + outputs.get(name, 0)
            work.append((starts[name], count, prompt, length))
        self._steps.append(step := _Step(work, time.perf_counter(), time.process_time()))
        if self._is_cuda:
            step.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            step.events[0].record()

    def end(self) -> None:
        """After the model has run, and again after sampling."""
        if not self._steps:
            return
        step = self._steps[-1]
        step.ended, step.cpu_ended = time.perf_counter(), time.process_time()
        if self._is_cuda:
            step.events[1].record()
            step.peak_memory = torch.cuda.max_memory_allocated(self._device)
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
