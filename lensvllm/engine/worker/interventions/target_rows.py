"""Which rows of a step each intervention changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from lensvllm.engine.protocol import EditRun
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.scheduled_rows import Schedule
from lensvllm.spool.transfer import to_device


@dataclass(frozen=True)
class TargetRows:
    """The rows of one intervention, ascending and each once."""

    rows: torch.Tensor
    value_rows: np.ndarray
    request_ids: list[str]
    """Those of the whole step."""
    index: np.ndarray
    """(row, 3): the place in ``request_ids``, the position and the token."""
    requests: np.ndarray
    """Each row's request number."""
    factors: torch.Tensor | None
    """(row, 1): what each row multiplies added values by, unless all take them as they are."""


def find_target_rows(
    schedule: Schedule, batch: Batch, device: torch.device
) -> dict[int, TargetRows]:
    """By the intervention's place in its list."""
    if not (edited := set(schedule.edited)):
        return {}
    # Only the device knows the positions after a draft, so this one copy waits for it.
    index = batch.index().cpu().numpy()
    bounds = np.searchsorted(index[:, 0], np.arange(len(batch.request_ids) + 1)).tolist()
    numbers = np.full(len(batch.request_ids), -1)
    found: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    factors: dict[int, np.ndarray] = defaultdict(lambda: np.ones((len(numbers), 1), np.float32))
    for place, request_id in enumerate(batch.request_ids):
        first, count = bounds[place], bounds[place + 1] - bounds[place]
        if request_id not in edited or not count:
            continue
        request, least = schedule.requests[request_id].targets, int(index[first, 1])
        numbers[place] = request.number
        for intervention, factor in request.factors:
            factors[intervention][place] = factor
        for intervention, start, stop, step, value_row, value_step in request.runs:
            passed, positions = _within(range(start, stop, step), range(least, least + count))
            if positions:
                rows, value_rows = found[intervention]
                rows += (first + position - least for position in positions)
                value_rows += (value_row + (passed + i) * value_step for i in range(len(positions)))
    targets = {}
    for intervention, (rows, value_rows) in found.items():
        # A position may be named twice, as 4 and -1 can be. The last naming counts.
        once, last = np.unique(rows[::-1], return_index=True)
        owners = index[once, 0]
        targets[intervention] = TargetRows(
            to_device(once, device),
            np.array(value_rows[::-1])[last],
            batch.request_ids,
            index[once],
            numbers[owners],
            to_device(factors[intervention][owners], device) if intervention in factors else None,
        )
    return targets


def interventions_by_position(runs: Iterable[EditRun], window: range) -> dict[int, tuple[int, ...]]:
    """For each position in the window that a request's runs name, their interventions in order."""
    found = defaultdict(set)
    for intervention, start, stop, step, _, _ in runs:
        for position in _within(range(start, stop, step), window)[1]:
            found[position].add(intervention)
    return {position: tuple(sorted(interventions)) for position, interventions in found.items()}


def _within(run: range, window: range) -> tuple[int, range]:
    """How many of the run's positions come before the window, and those that lie in it."""
    passed = len(range(run.start, min(run.stop, window.start), run.step))
    return passed, range(run.start, min(run.stop, window.stop), run.step)[passed:]
