"""What lensvllm costs a server with 32 clients, and whether its memory stays flat.

Each contender's run stands between two runs of plain ``vllm serve``, and is divided by their mean.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import aiohttp
import httpx
import numpy as np
import psutil

import lensvllm
from benchmarks.capture.__main__ import paired_ratios, spread
from tests.support.servers import free_port

CLIENTS = 32
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}
PLAIN = ["-m", "vllm.entrypoints.openai.api_server", "--model"]
OURS = ["-m", "lensvllm.cli", "serve"]
_seeds = iter(range(1 << 30))


@contextmanager
def started(command, model, *flags):
    """Yields a function that waits for the server, and gives its URL and its process."""
    port = free_port()
    flags += ("--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=512")
    flags += (f"--kv-cache-memory-bytes={1 << 30}", "--gpu-memory-utilization=0.2")
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *command, model, *flags],
            env=os.environ | ENVIRONMENT,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def ready():
            while process.poll() is None:
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health", timeout=None)
                except httpx.TransportError:
                    time.sleep(1)
                else:
                    return f"http://127.0.0.1:{port}", psutil.Process(process.pid)
            log.seek(0)
            sys.exit(log.read()[-8000:])

        try:
            yield ready
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def send(base_url, requests, prompt_tokens, new_tokens, more=lambda: {}):
    """Each client sends its next request when the last has returned. No prompt is repeated."""
    rng, left = np.random.default_rng(next(_seeds)), iter(range(requests))

    async def client(session):
        for _ in left:
            body = {"prompt": rng.integers(20, 250, prompt_tokens).tolist(), "temperature": 0}
            body |= {"max_tokens": new_tokens, "ignore_eos": True, **more()}
            async with session.post(f"{base_url}/completions", json=body) as reply:
                assert reply.status == 200, await reply.text()
                await reply.read()

    async def crowd():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))

    asyncio.run(crowd())


def speed(model, layer, rounds):
    def seconds(url, block=lambda url: nullcontext()):
        # A worker spins for about a second after its last step.
        time.sleep(1.2)
        send(f"{url}/v1", 1, 4, 2)
        began = time.perf_counter()
        with block(url) as opened:
            send(opened.base_url if opened else f"{url}/v1", 2 * CLIENTS, 32, 64)
        return time.perf_counter() - began

    with ExitStack() as stack:
        servers = started(PLAIN, model), started(OURS, model, "--compile-taps")
        plain, ours = (ready()[0] for ready in list(map(stack.enter_context, servers)))
        with lensvllm.capture(ours, layers=layer) as trace:
            send(trace.base_url, CLIENTS, 32, 4)
        assert not trace.steps.eager.any()
        steer = lensvllm.Steer(layer, np.full(trace.dataset.sizes["hidden"], 0.01))
        contenders = {
            "No block open": partial(seconds, ours),
            "One layer recorded": partial(seconds, ours, partial(lensvllm.capture, layers=layer)),
            "One layer steered": partial(seconds, ours, lambda url: lensvllm.intervene(url, steer)),
        }
        seconds(plain), seconds(ours)
        ratios, baseline = paired_ratios(partial(seconds, plain), contenders, rounds)
    print(f"| Plain server, seconds | {spread(baseline)} |")
    for name, values in ratios.items():
        print(f"| {name} | {spread(values)} |", flush=True)


def memory(model, requests):
    """One block, whose requests each have a label, a factor and scores of their own."""
    numbers = iter(range(requests))

    def options():
        n = next(numbers)
        return {"lensvllm": {"labels": {"n": n}, "interventions": {"x": n / requests}, "scores": 1}}

    with started(OURS, model, "--enforce-eager") as ready, tempfile.TemporaryDirectory() as folder:
        url, root = ready()
        processes = [psutil.Process(), root, *root.children(recursive=True)]
        width = lensvllm.describe(url).sites.bytes_per_token["embed"] // 4
        given = {"project": np.eye(8, width), "sites": "resid_post", "layers": 1}
        given["interventions"] = {"x": lensvllm.Steer(1, np.full(width, 0.01))}
        print("| Requests | Notebook, MB | API server | Engine |\n|---|---|---|---|")
        with lensvllm.capture(url, Path(folder) / "run.zarr", **given) as trace:
            for done in range(requests // 5, requests + 1, requests // 5):
                send(trace.base_url, requests // 5, 8, 2, options)
                notebook, api, *engine = (one.memory_info().rss / 1e6 for one in processes)
                print(f"| {done:,} | {notebook:.0f} | {api:.0f} | {sum(engine):.0f} |", flush=True)
        assert sorted(trace.requests.n) == list(range(requests))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "memory"))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.part == "speed":
        speed("HuggingFaceTB/SmolLM2-135M-Instruct", 12, arguments.rounds)
    else:
        from tests.support.checkpoints import checkpoint

        memory(str(checkpoint("llama")), 10_000)


if __name__ == "__main__":
    main()
