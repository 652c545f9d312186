"""How the time of joining and labelling grows: ten times the job, against the job.

    python -m benchmarks.labels [--rounds 3]

A ratio of 10 is linear. Times are CPU seconds of this process.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np

from lensvllm import open_trace
from lensvllm.plan.layout import Layout
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.request import Request
from lensvllm.store.writer import Writer

REQUESTS, HIDDEN = 1000, 4
VOCABULARY = Vocabulary.from_pieces([bytes([i]) for i in range(256)])

Job = Callable[[], object]


def write_store(folder: Path) -> Path:
    header = Header(Layout(("resid_post",), HIDDEN, (0,)), {}, VOCABULARY)
    ids = np.array([65])
    with closing(Writer(Location.parse(folder), header, "w-")) as writer:
        writer.append({"resid_post": np.zeros((REQUESTS, 1, HIDDEN), "f4")})
        for number in range(REQUESTS):
            writer.append(Request(ids, ids[:0], number).columns(number, range(1), ids, VOCABULARY))
        writer.seal()
        writer.commit(complete=True)
    return folder


def join(store: Path, folder: Path, size: int) -> Job:
    """Open stores as one, where every request has an id of its own."""
    parts = [open_trace(store).save(folder / str(n), progress=False) for n in range(size)]
    for number, part in enumerate(parts):
        part.label(id=[f"{number}-{request}" for request in range(REQUESTS)])
    return lambda: open_trace([part.path for part in parts]).requests


def new_labels(store: Path, folder: Path, size: int) -> Job:
    """Give a store one label after another."""
    trace = open_trace(store).save(folder, progress=False)
    return lambda: [trace.label(**{f"label_{n}": np.arange(REQUESTS) + n}) for n in range(size)]


def one_label(store: Path, folder: Path, size: int) -> Job:
    """Give one label to one request after another."""
    trace = open_trace(store).save(folder, progress=False)
    return lambda: [trace.select(request=n).label(id=f"id {n}") for n in range(size)]


CASES = {
    "Joining stores that each have an id label": (join, 10),
    "label(), a new label each": (new_labels, 20),
    "label(), one request each": (one_label, 20),
}


def cpu_seconds(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        store, numbers = write_store(Path(scratch, "store")), count()

        def seconds(prepare: Callable[[Path, Path, int], Job], size: int) -> float:
            folder = Path(scratch, str(next(numbers)))
            taken = cpu_seconds(prepare(store, folder, size))
            shutil.rmtree(folder)
            return taken

        for name, (prepare, size) in CASES.items():
            seconds(prepare, 2)
            pairs = [(seconds(prepare, size), seconds(prepare, 10 * size)) for _ in range(rounds)]
            ratios = [large / small for small, large in pairs]
            print(
                f"{name}, {10 * size} against {size}: {statistics.median(ratios):.1f} "
                f"({min(ratios):.1f} to {max(ratios):.1f}); "
                f"{statistics.median(large for _, large in pairs):.2f} s for the larger"
            )


if __name__ == "__main__":
    main()
