"""The CPU time of a capture on a real engine: for each byte, and for each request.

    python -m benchmarks.way_to_disk [--parts bytes requests] [--rounds 3] [--folder out]

The engine runs in the caller's thread, so every other thread's time is ours. A capture lasts from
entering the block until the store is complete and flushed.

Bytes: the model is tiny but wide, and still takes several times the CPU that its rows do. So our
share of the engine's thread is clocked around the calls in `IN_THE_ENGINE`, and around entering and
leaving. Each capture stands between two raw writes of its bfloat16 bytes, flushed too.

Requests: our share of the engine's thread is its time less that of plain runs before and after.
"""

from __future__ import annotations

import argparse
import os
import posix
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import lensvllm
from benchmarks.capture.__main__ import spread
from benchmarks.capture.contenders import Workload
from benchmarks.storage import ROOT, activations, flush, timed, write_raw
from lensvllm.recording.block import Block
from lensvllm.spool.step_buffer import StepBuffer
from tests.support.engines import Engine, Host
from tests.support.truth import greedy, token_prompt

OPTIONS = {"enable_prefix_caching": False, "max_num_seqs": 256, "kv_cache_memory_bytes": 1 << 30}
WIDE = Engine("wide", dtype="bfloat16", options=OPTIONS | {"max_num_batched_tokens": 512})
TINY = Engine("llama", options=OPTIONS)
WORKLOADS = Workload(32, 128, 1), Workload(64, 8, 41)
TINY_TOKENS = 4
IN_THE_ENGINE = {StepBuffer: ("begin", "put_kept", "end"), Block: ("sync",)}


@dataclass
class Cost:
    """In CPU seconds."""

    engine: float = 0.0
    """All of the engine's thread."""
    clocked: float = 0.0
    """The part of it that was spent in our calls."""
    others: float = 0.0
    threads: list[float] = field(default_factory=list)
    """``others``, for each thread that has ended."""
    rows_bytes: int = 0
    stored_bytes: int = 0

    @contextmanager
    def clocking(self) -> Iterator[None]:
        """May be nested."""
        before = self.clocked - time.thread_time()
        yield
        self.clocked = before + time.thread_time()

    def clock_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        return self.clocking()(original)

    def clock_thread(self, run: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda thread: (run(thread), self.threads.append(time.thread_time()))[0]


def run(llm: Any, work: Workload, store: Path | None, clock_calls: bool = False) -> Cost:
    """With no ``store``, a plain run."""
    # The tests' hosts do not flush.
    os.fsync, cost = posix.fsync, Cost()
    prompts = [token_prompt(work.prompt_tokens, seed) for seed in range(work.prompts)]
    with ExitStack() as undo, ExitStack() as block:
        each_thread = cost.clock_thread(threading.Thread.run)
        undo.enter_context(mock.patch.object(threading.Thread, "run", each_thread))
        for kind, names in IN_THE_ENGINE.items() if clock_calls else ():
            for name in names:
                clocked = cost.clock_call(getattr(kind, name))
                undo.enter_context(mock.patch.object(kind, name, clocked))
        process, thread = time.process_time(), time.thread_time()
        with cost.clocking():
            trace = store and block.enter_context(lensvllm.capture(llm, store, progress=False))
        llm.generate(prompts, greedy(work.new_tokens), use_tqdm=False)
        with cost.clocking():
            block.close()
        cost.engine = time.thread_time() - thread
        cost.others = time.process_time() - process - cost.engine
    if store:
        assert trace.complete
        assert trace.dataset.sizes["token"] == work.prompts * work.rows
        cost.rows_bytes = trace.dataset.resid_post.size * llm.model_config.dtype.itemsize
        cost.stored_bytes = sum(path.stat().st_size for path in store.rglob("c.*"))
        shutil.rmtree(store)
    return cost


def raw_write(folder: Path, size: int) -> float:
    values = activations("float32")
    repeats = round(size / values.nbytes)
    seconds = timed(lambda: (write_raw(folder, values, repeats), flush(folder))[0])[1]
    shutil.rmtree(folder)
    return seconds * size / (repeats * values.nbytes)


def print_table(title: str, columns: dict[str, list[dict[str, float]]]) -> None:
    """A column has a line of figures from each round."""
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in next(iter(columns.values()))[0]:
        cells = (spread([line[name] for line in lines]) for lines in columns.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def for_each_byte(folder: Path, rounds: int) -> None:
    columns: dict[str, list[dict[str, float]]] = {str(work): [] for work in WORKLOADS}
    with Host(WIDE) as host:
        row_bytes = host.run(run, Workload(1, 1, 1), folder / "store").rows_bytes
        for work in WORKLOADS:
            size = work.prompts * work.rows * row_bytes
            raws = [raw_write(folder / "raw", size) for _ in range(2)]
            for _ in range(rounds):
                cost = host.run(run, work, folder / "store", clock_calls=True)
                raws.append(raw_write(folder / "raw", size))
                raw, ours = np.mean(raws[-2:]), cost.clocked + cost.others
                line = {
                    "Against the raw write": ours / raw,
                    "Share of the busiest thread": max(cost.clocked, *cost.threads) / ours,
                    "Share of the engine's thread": cost.clocked / ours,
                    "CPU seconds a GB": ours / size * 1e9,
                    "Those of the raw write": raw / size * 1e9,
                    "Stored size, against bfloat16": cost.stored_bytes / size,
                }
                columns[str(work)].append(line)
    print_table("The way to disk, 32 layers of width 4,096", columns)


def for_each_request(folder: Path, requests: int) -> None:
    work = Workload(requests, TINY_TOKENS, 1)
    with Host(TINY) as host:
        host.run(run, Workload(500, TINY_TOKENS, 1), folder / "store")
        before, cost, after = (host.run(run, work, s) for s in (None, folder / "store", None))
    plain = [run.engine + run.others for run in (before, after)]
    lines = {
        "Ours": cost.engine + cost.others - np.mean(plain),
        "Of that, outside the engine's thread": cost.others,
        "Plain vLLM, before": plain[0],
        "Plain vLLM, after": plain[1],
    }
    print(f"\n| CPU milliseconds a request | {work} |\n|---|---|")
    for name, seconds in lines.items():
        print(f"| {name} | {1000 * seconds / requests:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ("bytes", "requests")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--folder", type=Path, default=ROOT / "out", help="on the disk to measure")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as folder:
        if "bytes" in arguments.parts:
            for_each_byte(Path(folder), arguments.rounds)
        if "requests" in arguments.parts:
            for_each_request(Path(folder), arguments.requests)


if __name__ == "__main__":
    main()
