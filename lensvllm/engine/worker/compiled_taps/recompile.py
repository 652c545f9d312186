"""Compiling a running engine's model and capturing its CUDA graphs again.

vLLM does the same when it adds ranks for elastic expert parallelism, and this keeps its order.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lensvllm.engine.cuda_graphs import has_graphs
from lensvllm.engine.monkeypatch import require
from lensvllm.engine.worker.model_runners import RunnerV1, adapt

_MOST_ROWS_WITHOUT_GRAPHS = 512


def graph_rows(worker: Any) -> int:
    """The most rows that a graph has. Without graphs: a token for each request of a full batch."""
    config = worker.vllm_config
    if not has_graphs(config):
        return int(min(config.scheduler_config.max_num_seqs, _MOST_ROWS_WITHOUT_GRAPHS))
    manager = getattr(worker.model_runner, "cudagraph_manager", None)
    shapes = (one for some in getattr(manager, "_capture_descs", {}).values() for one in some)
    sizes = [shape.num_tokens for shape in shapes]
    return int(max(sizes or [config.compilation_config.max_cudagraph_capture_size]))


def compiled_around(model: Any, modules: Iterable[Any]) -> list[Any]:
    """The parts of the model that vLLM compiles, and that hold one of the modules."""
    wanted = set(modules)
    parts = (part for part in model.modules() if not getattr(part, "do_not_compile", True))
    return [part for part in parts if not wanted.isdisjoint(part.modules())]


def forget_compiled(worker: Any, parts: list[Any]) -> None:
    """Drop the graphs, and the parts' compiled code. Nothing may run until ``compile_again``."""
    from vllm.compilation.wrapper import reset_compile_wrapper
    from vllm.config import set_current_vllm_config

    if has_graphs(worker.vllm_config):
        _release_graphs(worker)
    for part in parts:
        # torch.compiler.reset() would also drop the sampler's code, and the user's own.
        torch._dynamo.eval_frame.remove_from_cache(part.original_code_object())
        part.cleanup()
        with set_current_vllm_config(part.vllm_config):
            reset_compile_wrapper(part)


def compile_again(worker: Any) -> None:
    """By a step as large as any, which also shows that the engine still has room for one."""
    runner = worker.model_runner
    options = {} if isinstance(adapt(runner), RunnerV1) else {"skip_attn": True}
    with _dummy_steps(worker):
        runner._dummy_run(runner.max_num_tokens, is_profile=True, skip_eplb=True, **options)


def capture_graphs(worker: Any) -> None:
    # The worker's whole warm-up would reseed the sampler, and from 0.35 on shrink the KV cache.
    if has_graphs(worker.vllm_config):
        with _dummy_steps(worker):
            worker.model_runner.capture_model()


@contextmanager
def _dummy_steps(worker: Any) -> Iterator[None]:
    """Keep them from the KV cache, the experts' load counts and the random numbers."""
    from vllm.config import set_current_vllm_config

    runner = worker.model_runner
    device = torch.device(runner.device)
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(worker.vllm_config))
        stack.enter_context(torch.random.fork_rng([device] * (device.type == "cuda")))
        if isinstance(adapt(runner), RunnerV1):
            require(runner, "preserve_serving_state")
            stack.enter_context(runner.preserve_serving_state())
        elif has_graphs(worker.vllm_config):
            from vllm.v1.worker.gpu.eplb_utils import preserve_serving_state

            stack.enter_context(preserve_serving_state(runner))
        if suppress := getattr(getattr(runner, "eplb", None), "suppress", None):
            stack.enter_context(suppress())
        yield


def _release_graphs(worker: Any) -> None:
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    runner = worker.model_runner
    for owner in filter(None, (runner, getattr(runner, "speculator", None))):
        for manager in vars(owner).values():
            if hasattr(type(manager), "release_graphs"):
                manager.release_graphs()
    for kind in (CUDAGraphWrapper, BreakableCUDAGraphWrapper):
        for wrapper in list(kind._all_instances):
            # The process may hold another engine.
            if wrapper.vllm_config.compilation_config is worker.vllm_config.compilation_config:
                wrapper.clear_graphs()
    gc.collect()
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    # From 0.35 on. A pool in which a library still holds a tensor cannot be captured into again.
    if renew := getattr(worker.elastic_ep_executor, "_switch_to_fresh_graph_pool", None):
        renew()
