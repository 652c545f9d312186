"""How the time and memory of reading a trace grow with its rows, requests, layers and labels.

python -m benchmarks.reading                    # each job on a trace, and on ten times the rows
python -m benchmarks.reading --grow layers      # or ten times the layers, or the label's values
python -m benchmarks.reading --only compare     # the jobs with this in their name
python -m benchmarks.reading --loops            # the time for one request of a loop over them
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.analysis import DOMAINS, ROOT, peak_bytes
from lensvllm import Trace, compare, open_trace
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.request import Request
from lensvllm.store.writer import Writer

HIDDEN, RULE, LOOPED = 8, RoutingRule(8, 2), 1000


@dataclass(frozen=True)
class Shape:
    """A synthetic trace. Its sites are narrow, so that what is held for each row shows."""

    requests: int = 5000
    length: int = 60
    layers: int = 4
    values: int = 100
    """Of the label ``topic``."""
    is_moe: bool = True

    @property
    def rows(self) -> int:
        return self.requests * self.length

    def open(self, side: int = 0) -> Trace:
        """Written under ``out/`` on first use. The two sides have the same tokens."""
        path = ROOT / "out" / f"reading-{'-'.join(map(str, astuple(self)))}-{side}.zarr"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}.zarr")
            self._write(unfinished, side)
            unfinished.rename(path)
        return open_trace(path)

    def _write(self, path: Path, side: int) -> None:
        words, numbers = np.random.default_rng(0), np.random.default_rng([1, side])
        vocabulary = Vocabulary.from_pieces([f" w{i}".encode() for i in range(32_000)])
        layers = tuple(range(self.layers))
        layout = Layout(("resid_post",), HIDDEN, layers)
        if self.is_moe:
            sites = ("resid_post", "router_logits", "expert_ids", "expert_weights")
            layout = Layout(sites, HIDDEN, layers, layers, RULE.experts, RULE.top_k)
        rules = dict.fromkeys(layout.moe_layers, RULE)
        header = Header(layout, {"model": "synthetic", "dtype": "float32"}, vocabulary, rules)
        prompt = self.length * 4 // 5
        with closing(Writer(Location.parse(path), header, "w")) as writer:
            for first in range(0, self.requests, 250):
                lines = []
                for number in range(first, min(first + 250, self.requests)):
                    ids = words.zipf(1.2, self.length + 1) % len(vocabulary)
                    request = Request(ids[:prompt], ids[prompt:], number)
                    steps = np.full(self.length, number // 8)
                    lines.append(request.columns(number, range(self.length), steps, vocabulary))
                shape = 2, len(lines) * self.length, self.layers, HIDDEN
                stream, logits = numbers.standard_normal(shape, np.float32)
                values = stream, logits, *(RULE.choose(logits) if self.is_moe else ())
                writer.append(dict(zip(layout.sites, values, strict=False)))
                writer.append({n: np.concatenate([line[n] for line in lines]) for n in lines[0]})
                writer.seal()
            writer.commit(complete=True)
        trace, each = open_trace(path), np.arange(self.requests)
        trace.label(domain=np.array(DOMAINS)[each % 4], topic=each % self.values, id=each)
        trace.label_tokens(part=np.array(["head", "body"])[np.arange(self.rows) % 7 // 5])


def _compare(trace: Trace, other: Trace) -> object:
    comparison = compare(trace, other)
    return comparison.summary, comparison.pairs, comparison.plot()


def _explore(trace: Trace) -> None:
    explorer = trace.explore()
    for click in ({"layer": 1}, {"filters": {"domain": "code"}}, {"request": 4}, {"token": (4, 9)}):
        explorer.show(**click)


def _plan_replay(trace: Trace) -> None:
    from lensvllm.experiments.replay.plan import ReplayPlan
    from lensvllm.recording.options import CaptureOptions

    plan = ReplayPlan(trace._snapshot, CaptureOptions(), None)
    plan.require_fit("synthetic", len(trace.vocabulary), trace.vocabulary)


def _copied(trace: Trace) -> Trace:
    return open_trace(shutil.copytree(trace.path, "copy.zarr"))


Job = Callable[[Trace, Trace], object]
JOBS: dict[str, Job] = {
    "compare, with summary, pairs and plot": _compare,
    "explore, and four clicks": lambda t, _: _explore(t),
    "report": lambda t, _: t.report("report.html"),
    "repr": lambda t, _: repr(t),
    "select(domain=)": lambda t, _: t.select(domain="code").dataset,
    "select(position=)": lambda t, _: t.select(position=slice(1, None)).dataset,
    "select(role=, part=)": lambda t, _: t.select(role="unknown", part="head").dataset,
    "select(token_text=)": lambda t, _: t.select(token_text=" w1").dataset,
    "label_tokens": lambda t, _: _copied(t).label_tokens(first=t.dataset.position == 0),
    "label_spans": lambda t, _: _copied(t).label_spans("seven", re.compile("w7 ")),
    "pool": lambda t, _: t.pool(),
    "batches": lambda t, _: sum(1 for _ in t.batches(layer=0, memory=8 << 20)),
    "token_ids of each request": lambda t, _: sum(len(t.token_ids(n)) for n in range(len(t))),
    "norms(by='topic')": lambda t, _: t.activations.norms(by="topic"),
    "norms(by='token_text')": lambda t, _: t.select(layer=0).activations.norms(by="token_text"),
    "outlier_channels": lambda t, _: t.activations.outlier_channels(),
    "layer_similarity": lambda t, _: t.activations.layer_similarity(center=True),
    "pca": lambda t, _: t.activations.pca(0),
    "plot.norms": lambda t, _: t.plot.norms(),
    "plot.pca": lambda t, _: t.plot.pca(0, by="domain"),
    "save": lambda t, _: t.select(position=slice(1, None)).save(
        "copy.zarr", progress=False, context=True
    ),
    "verify": lambda t, _: t.verify(),
    "planning a replay": lambda t, _: _plan_replay(t),
}
ROUTING_JOBS: dict[str, Job] = {
    "utilization(by=['topic', 'part'])": lambda t, _: t.experts.utilization(["topic", "part"]),
    "specialization": lambda t, _: t.experts.specialization("domain"),
    "vocabulary_specialization": lambda t, _: t.experts.vocabulary_specialization(),
    "top_tokens": lambda t, _: t.experts.top_tokens(0, 7),
    "examples": lambda t, _: t.experts.examples(0, 7, distinct="token_id"),
    "coactivation(by='topic')": lambda t, _: t.experts.coactivation(0, by="topic"),
    "repetition": lambda t, _: t.experts.repetition(by="domain"),
    "entropy(by='request')": lambda t, _: t.experts.entropy(by="request"),
    "balancedness(by='step')": lambda t, _: t.experts.balancedness(4, by="step"),
    "plot.routing_map": lambda t, _: t.plot.routing_map(),
}
LOOPS: dict[str, Callable[[Any], object]] = {
    "nothing": lambda rows: None,
    "`token_text`, `token_id` and a label": lambda rows: [
        rows[name].values for name in ("token_text", "token_id", "domain")
    ],
    "`resid_post.values`": lambda rows: rows.resid_post.values,
    "`resid_post.sel(layer=1).values`": lambda rows: rows.resid_post.sel(layer=1).values,
}


def _run_here(job: str, shape: Shape) -> None:
    import lensvllm.views.explorer.widget
    import lensvllm.views.report.page  # noqa: F401 (so that no job is charged for an import)

    traces = shape.open(), shape.open(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        os.chdir(folder)
        start = time.process_time()
        (JOBS | ROUTING_JOBS)[job](*traces)
        print(json.dumps([time.process_time() - start, peak_bytes()]))


def _run_apart(job: str, shape: Shape) -> list[float]:
    """In a process of its own, so that the peak memory is this job's."""
    command = [sys.executable, "-m", "benchmarks.reading", "--job", job, json.dumps(astuple(shape))]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def _print_growth(small: Shape, large: Shape, only: str) -> None:
    print(
        "| Job | CPU seconds | Against the smaller | Peak memory | Growth |\n|---|---|---|---|---|"
    )
    for job in JOBS | (ROUTING_JOBS if small.is_moe else {}):
        if re.search(only, job):
            (before, held), (seconds, peak) = (_run_apart(job, one) for one in (small, large))
            growth = (peak - held) / (large.rows - small.rows or large.rows)
            cells = f"{seconds:.1f} | {seconds / before:.1f} | {peak / 1e6:.0f} MB"
            print(f"| {job} | {cells} | {growth:.0f} bytes a row |", flush=True)


def _print_loops(small: Shape, large: Shape) -> None:
    print("| The loop reads | CPU ms a request | Against the smaller |\n|---|---|---|")
    for name, read in LOOPS.items():
        seconds = []
        for trace in (small.open(), large.open()):
            read(trace[-1])
            start = time.process_time()
            for rows in islice(trace, LOOPED):
                read(rows)
            seconds.append((time.process_time() - start) / LOOPED)
        print(f"| {name} | {1000 * seconds[1]:.1f} | {seconds[1] / seconds[0]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    grown = ("requests", "length", "layers", "values")
    parser.add_argument("--grow", choices=grown, default="requests")
    parser.add_argument("--requests", type=int, default=Shape.requests, help="of the smaller trace")
    parser.add_argument("--dense", action="store_true", help="a trace without routing")
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--loops", action="store_true")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return _run_here(options.job[0], Shape(*json.loads(options.job[1])))
    small = Shape(options.requests, is_moe=not options.dense)
    large = replace(small, **{options.grow: 10 * getattr(small, options.grow)})
    for shape in (small, large):
        shape.open(), shape.open(1)
    print(f"{large}\nagainst {small}, on {os.cpu_count()} cores\n")
    return (
        _print_loops(small, large) if options.loops else _print_growth(small, large, options.only)
    )


if __name__ == "__main__":
    main()
