"""The tables of steps: each step's entry in the spool, joined with every worker's measures."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from lensvllm.spool.files import StepLog
from lensvllm.store.schema import STEP_COLUMNS, WORKER_COLUMNS, fill_value

Measure = dict[str, Any]


class StepTables:
    def __init__(self, stages: list[list[int]]) -> None:
        """``stages`` has the ranks of each pipeline stage."""
        self._stages = stages
        self._entries: list[StepLog] = []
        self._measures: dict[int, dict[int, Measure]] = defaultdict(dict)

    def add(
        self, entries: list[StepLog], measures: list[Measure], first_step: int, is_last: bool
    ) -> dict[str, np.ndarray]:
        """The columns of the steps that all workers have reported; if ``is_last``, of all."""
        self._entries += entries
        for measure in measures:
            self._measures[measure["step"]][measure["rank"]] = measure
        count, lines, workers = sum(map(len, self._stages)), [], []
        for entry in self._entries:
            if len(self._measures[entry["step"]]) < count and not is_last:
                break
            by_rank, step = self._measures.pop(entry["step"]), entry["step"] + first_step
            workers += [by_rank[rank] | {"step": step} for rank in sorted(by_rank)]
            own = {"step": step, "eager": entry["eager"], "seconds": self._seconds(by_rank)}
            lines.append(by_rank.get(self._stages[0][0], {}) | own)
        del self._entries[: len(lines)]
        tables = {"steps": (STEP_COLUMNS, lines), "workers": (WORKER_COLUMNS, workers)}
        return {
            f"{group}/{name}": np.array([line.get(name, fill_value(dtype)) for line in table])
            for group, (columns, table) in tables.items()
            for name, dtype in columns.items()
            if table
        }

    def _seconds(self, by_rank: dict[int, Measure]) -> float:
        """A stage takes as long as its slowest rank, and stages follow each other."""
        times = [
            [by_rank.get(r, {}).get("seconds", np.nan) for r in ranks] for ranks in self._stages
        ]
        return float(sum(map(np.max, times)))
