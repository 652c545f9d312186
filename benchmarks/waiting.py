"""Many short requests behind a long one: the largest spool, and the time that their order costs.

    python -m benchmarks.waiting [--short 1000 10000]

The model is the tests' tiny Llama, so that storing is a large share of the work.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import lensvllm
from lensvllm.disk import SCRATCH_VARIABLE
from tests.support.engines import Engine, Host
from tests.support.truth import greedy, token_prompt

TOKENS = 64
AT_ONCE = 16
ENGINE = Engine("llama", options={"max_model_len": 1024, "max_num_seqs": AT_ONCE})


def run(llm: Any, short: int, order: str) -> dict[str, float]:
    prompts = [token_prompt(TOKENS, seed) for seed in range(1 + short)]
    # The long request outlasts the others by a few steps.
    params = [greedy(short // (AT_ONCE - 1) + 10), *[greedy(1)] * short]
    with tempfile.TemporaryDirectory() as name:
        spool, store, ended = Path(name, "spool"), Path(name, "store"), threading.Event()
        os.environ[SCRATCH_VARIABLE], sizes = str(spool), [0]

        def watch() -> None:
            while not ended.wait(0.25):
                with suppress(FileNotFoundError):
                    sizes.append(sum(path.stat().st_size for path in spool.rglob("*.rows")))

        (watcher := threading.Thread(target=watch)).start()
        start = time.perf_counter()
        with lensvllm.capture(llm, store, order=order, progress=False) as trace:
            llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        ended.set()
        watcher.join()
        return {"seconds": seconds, "spool": max(sizes), "rows": trace.dataset.resid_post.nbytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=int, nargs="+", default=[1000, 10_000])
    counts = parser.parse_args().short
    print('| Short requests | Rows, MB | Largest spool, MB | Time against `order="finished"` |')
    print("|---|---|---|---|")
    with Host(ENGINE) as host:
        host.run(run, 100, "submitted")
        for short in counts:
            before, ours, after = (
                host.run(run, short, order) for order in ("finished", "submitted", "finished")
            )
            ratio = 2 * ours["seconds"] / (before["seconds"] + after["seconds"])
            rows, spool = ours["rows"] / 1e6, ours["spool"] / 1e6
            print(f"| {short:,} | {rows:,.0f} | {spool:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
