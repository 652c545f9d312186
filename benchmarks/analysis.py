"""Time and peak memory of routing analyses on a synthetic trace the size of DeepSeek-V3's.

python -m benchmarks.analysis              # utilization against merely reading the ids
python -m benchmarks.analysis --all        # every routing measure that the trace allows
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from lensvllm import Trace, open_trace
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.request import Request
from lensvllm.store.writer import Writer

ROOT = Path(__file__).resolve().parent.parent
TOKENS, REQUEST_TOKENS = 1_000_000, 1000
MOE_LAYERS, EXPERTS, TOP_K = tuple(range(3, 61)), 256, 8
DOMAINS = ("code", "math", "prose", "chat")


def large_trace(tokens: int = TOKENS) -> Trace:
    """The synthetic trace, written under ``out/`` on first use (about 2 GB).

    Requests have 1,000 rows each and a ``domain`` label. Routing is uniformly random.
    """
    path = ROOT / "out" / f"large-{tokens}.zarr"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.zarr")
        _write(unfinished, tokens // REQUEST_TOKENS)
        unfinished.rename(path)
    return open_trace(path)


def _write(path: Path, requests: int) -> None:
    random = np.random.default_rng(0)
    vocabulary = Vocabulary.from_pieces([f" w{i}".encode() for i in range(32_000)])
    layout = Layout(("expert_ids", "expert_weights"), 7168, (), MOE_LAYERS, EXPERTS, TOP_K)
    rules = dict.fromkeys(MOE_LAYERS, RoutingRule(EXPERTS, TOP_K, "sigmoid"))
    header = Header(layout, {"model": "synthetic/58x256", "dtype": "float32"}, vocabulary, rules)
    # Drawing from a pool is many times quicker than a top k for each of 58 million choices.
    pool_ids, pool_weights = rules[3].choose(random.standard_normal((1 << 16, EXPERTS)))
    pool_ids, pool_weights = pool_ids.astype(np.int16), pool_weights.astype(np.float32)
    with closing(Writer(Location.parse(path), header, "w")) as writer:
        for number in range(requests):
            shape = (REQUEST_TOKENS, len(MOE_LAYERS))
            drawn = random.integers(len(pool_ids), size=shape)
            ids = pool_ids[drawn] ^ random.integers(EXPERTS, size=(*shape, 1), dtype=np.int16)
            writer.append({"expert_ids": ids, "expert_weights": pool_weights[drawn]})
            words = random.zipf(1.2, REQUEST_TOKENS + 1) % len(vocabulary)
            request = Request(words[:800], words[800:], number)
            steps = np.full(REQUEST_TOKENS, number // 8)
            writer.append(request.columns(number, range(REQUEST_TOKENS), steps, vocabulary))
            writer.seal()
        writer.commit(complete=True)
    open_trace(path).label(domain=[DOMAINS[i % len(DOMAINS)] for i in range(requests)])


READ = "reading the ids (dask max)"
JOBS: dict[str, Callable[[Trace], object]] = {
    READ: lambda trace: trace.dataset.expert_ids.data.max().compute(),
    "utilization()": lambda trace: trace.experts.utilization(),
    "utilization(by='domain')": lambda trace: trace.experts.utilization(by="domain"),
    "select(position=slice(1, None)), utilization()": lambda trace: trace.select(
        position=slice(1, None)
    ).experts.utilization(),
    "utilization(weighted=True)": lambda trace: trace.experts.utilization(weighted=True),
    "specialization('domain')": lambda trace: trace.experts.specialization("domain"),
    "vocabulary_specialization()": lambda trace: trace.experts.vocabulary_specialization(),
    "top_tokens(30, 7)": lambda trace: trace.experts.top_tokens(30, 7),
    "examples(30, 7)": lambda trace: trace.experts.examples(30, 7),
    "coactivation(30)": lambda trace: trace.experts.coactivation(30),
    "transitions(30)": lambda trace: trace.experts.transitions(30),
    "repetition()": lambda trace: trace.experts.repetition(),
    "balancedness(32, by='step')": lambda trace: trace.experts.balancedness(32, by="step"),
}


def _run_here(job: str, tokens: int) -> None:
    trace = large_trace(tokens)
    start = time.perf_counter()
    JOBS[job](trace)
    print(json.dumps([time.perf_counter() - start, peak_bytes()]))


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux ru_maxrss starts from the parent's peak, which may be that of writing the trace.
    return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])


def _run_apart(job: str, tokens: int) -> list[float]:
    """In a process of its own, so that the peak memory is this job's."""
    command = [sys.executable, "-m", "benchmarks.analysis", "--job", job, "--tokens", str(tokens)]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="run every measure")
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return _run_here(options.job, options.tokens)
    large_trace(options.tokens)
    runs: dict[str, list[list[float]]] = {
        job: [] for job in list(JOBS)[: None if options.all else 3]
    }
    for _ in range(options.repeats):
        for job, results in runs.items():
            results.append(_run_apart(job, options.tokens))
    seconds = {job: statistics.median(run[0] for run in runs[job]) for job in runs}
    print(f"{options.tokens:,} tokens, {os.cpu_count()} cores, median of {options.repeats}\n")
    print("| Job | Seconds | Against reading | Peak memory of the process |\n|---|---|---|---|")
    for job, results in runs.items():
        ratio, peak = seconds[job] / seconds[READ], max(run[1] for run in results)
        print(f"| {job} | {seconds[job]:.1f} | {ratio:.1f} | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
