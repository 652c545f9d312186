"""Each contender's way to do the work. Every engine lives in a process of its own."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import peers

OUT = Path("out")


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.prompts} x ({self.prompt_tokens} + {self.new_tokens})"

    @property
    def rows(self) -> int:
        return self.prompt_tokens + self.new_tokens - 1

    def arguments(self, **options):
        from vllm import SamplingParams

        ids = np.random.default_rng(0).integers(300, 20_000, (self.prompts, self.prompt_tokens))
        params = SamplingParams(
            temperature=0, max_tokens=self.new_tokens, ignore_eos=True, **options
        )
        return [{"prompt_token_ids": row} for row in ids.tolist()], params


def _engine_options(dtype: str) -> dict:
    from vllm.platforms import current_platform

    # With the prefix cache, a repeat would skip the work that every recorder must do.
    options = {"dtype": dtype, "max_model_len": 256, "enable_prefix_caching": False}
    options |= {"max_num_seqs": 32, "gpu_memory_utilization": 0.2}
    return options | ({"kv_cache_memory_bytes": 1 << 29} if current_platform.is_cpu() else {})


@functools.cache
def _random_sae(width: int, size: int):
    import lensvllm

    warnings.filterwarnings("ignore", "The SAE .* does not fit")
    rows = np.random.default_rng(0).standard_normal((size, width), np.float32)
    weights = {"W_enc": rows.T, "b_enc": rows[:, 0], "W_dec": rows, "b_dec": rows[0]}
    return lensvllm.SAE(weights, layer=12, k=32, subtract_b_dec=True)


@contextlib.contextmanager
def _stopwatch(times: list):
    start = time.perf_counter()
    yield
    times.append(time.perf_counter() - start)


class Plain:
    """vLLM, alone or under lensvllm."""

    def __init__(self, model: str, dtype: str, eager: bool = True):
        from vllm import LLM

        self.llm = LLM(model, enforce_eager=eager, **_engine_options(dtype))

    def run(
        self, work: Workload | None, capture: dict | None = None, steers: bool = False
    ) -> float:
        import lensvllm

        arguments, times = work and work.arguments(), []
        if capture and (size := capture.get("features")):
            width = self.llm.model_config.get_hidden_size()
            capture = capture | {"features": {"res": _random_sae(width, size)}}
        folder = tempfile.mkdtemp(prefix="bench-", dir=OUT)
        with _stopwatch(times), contextlib.ExitStack() as block:
            if capture is not None:
                recording = lensvllm.capture(self.llm, f"{folder}/run", progress=False, **capture)
                trace = block.enter_context(recording)
            if steers:
                vector = np.ones(self.llm.model_config.get_hidden_size())
                block.enter_context(lensvllm.intervene(self.llm, lensvllm.Steer(12, vector, 0.1)))
            if work:
                self.llm.generate(*arguments, use_tqdm=False)
        if work and capture is not None:
            assert trace.complete
            assert trace.dataset.sizes["token"] == work.prompts * work.rows
        shutil.rmtree(folder)
        return times[0]

    def peak_memory(self, work: Workload, capture: dict | None) -> int:
        """The largest sum of resident memory over this process and the engine's."""
        import psutil

        me, done, peaks = psutil.Process(), threading.Event(), []
        processes = [me, *me.children(recursive=True)]

        def watch():
            while not done.wait(0.05):
                peaks.append(sum(process.memory_info().rss for process in processes))

        watcher = threading.Thread(target=watch)
        watcher.start()
        self.run(work, capture)
        done.set()
        watcher.join()
        return max(peaks)


class Compiled(Plain):
    def __init__(self, model: str, dtype: str):
        super().__init__(model, dtype, eager=False)

    def compile_taps(self) -> str:
        import lensvllm

        with _stopwatch(times := []):
            taps = lensvllm.compile_taps(self.llm, progress=False)
        # A block that left compiled code would be timed under the wrong name.
        warnings.filterwarnings("error", "This block runs eagerly")
        return f"compile_taps took {times[0]:.0f} s: {taps}"


class VllmLens(Plain):
    peer = "vllm-lens"

    def run(self, work: Workload) -> float:
        arguments, times = work.arguments(extra_args={"output_residual_stream": True}), []
        with _stopwatch(times):
            outputs = self.llm.generate(*arguments, use_tqdm=False)
            streams = [output.activations["residual_stream"] for output in outputs]
        _check(streams, self.llm, work)
        return times[0]


class Nnsight:
    peer = "nnsight"

    def __init__(self, model: str, dtype: str):
        from nnsight.modeling.vllm import VLLM
        from vllm.platforms import current_platform

        if current_platform.is_cpu():
            peers.adapt_nnsight_to_cpu(VLLM)
        self.model = VLLM(model, dispatch=True, enforce_eager=True, **_engine_options(dtype))

    def run(self, work: Workload) -> float:
        import nnsight
        import torch

        llm, layers, count = self.model.vllm_entrypoint, [*self.model.model.layers], work.new_tokens
        # nnsight's advice for sweeps: install the block once. That is not timed.
        with self.model.edit() as (tracer, edit):
            steps = nnsight.save([])
            for _ in tracer.iter[:count]:
                rows = []
                for layer in layers:
                    out = layer.output
                    rows.append(out[0] + out[1] if isinstance(out, tuple) else out.clone())
                steps.append(torch.stack(rows))
        arguments, times = work.arguments(), []
        with _stopwatch(times):
            outputs = llm.generate(*arguments, use_tqdm=False)
            streams = [torch.cat(output.saves["steps"], dim=1) for output in outputs]
        edit.clear()
        _check(streams, llm, work)
        return times[0]


def _check(streams: list, llm, work: Workload) -> None:
    shape = llm.llm_engine.model_config.get_total_num_hidden_layers(), work.rows
    assert [stream.shape[:2] for stream in streams] == [shape] * work.prompts


def _serve(connection, kind: type, model: str, dtype: str) -> None:
    log = os.open(OUT / "bench.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    # Neither peer runs on the V2 runner.
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
    try:
        if peer := getattr(kind, "peer", None):
            sys.path.insert(0, str(peers.peer_folder(peer)))
        contender = kind(model, dtype)
        connection.send(None)
        while call := connection.recv():
            connection.send(getattr(contender, call[0])(*call[1:]))
    except Exception:
        connection.send(RuntimeError(f"{kind.__name__} failed:\n{traceback.format_exc()}"))


class Remote(contextlib.AbstractContextManager):
    """A contender in another process: ``remote("run", work)`` calls its method."""

    def __init__(self, kind: type, model: str, dtype: str):
        OUT.mkdir(exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, model, dtype))
        self._process.start()
        theirs.close()

    def __enter__(self):
        self._answer()
        return self

    def __call__(self, *call):
        self._connection.send(call)
        return self._answer()

    def __exit__(self, *exception):
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self._process.join(30)
        self._process.terminate()

    def _answer(self):
        if isinstance(answer := self._connection.recv(), Exception):
            raise answer
        return answer
