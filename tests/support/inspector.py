"""A worker extension through which tests look into real workers, and break them."""

import os
import signal
import threading
from pathlib import Path

import torch

INSPECTED = {"worker_extension_cls": "tests.support.inspector.Inspector"}


def on_workers(llm, name, *args):
    """Call the function of this module with that name on every worker."""
    return llm.collective_rpc("inspect_for_test", args=(name, args))


class Inspector:
    def inspect_for_test(self, name, args):
        return globals()[name](self, *args)


def _layers(worker):
    from lensvllm.engine.discovery.structure import ModelStructure

    return ModelStructure.of(worker).layers


def add_plain_hook(worker):
    worker.hook_calls = []
    layer = next(iter(_layers(worker).values()))
    worker.plain_hook = layer.register_forward_hook(lambda *_: worker.hook_calls.append(1))


def plain_hook_calls(worker):
    """How often the plain hook has fired since the last look."""
    count = len(worker.hook_calls)
    worker.hook_calls.clear()
    return count


def remove_plain_hook(worker):
    worker.plain_hook.remove()


def footprint(worker):
    """All that a capture changes in a worker."""
    modules = list(worker.get_model().modules())
    runner = worker.model_runner
    owners = [runner, *modules, *(m.router for m in modules if hasattr(m, "router"))]
    dispatcher = getattr(runner, "cudagraph_dispatcher", None)
    return {
        "hooks": sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules),
        "shadowed": sorted(n for o in owners for n in vars(o) if callable(getattr(type(o), n, 0))),
        "compiled": [not m.do_not_compile for m in modules if hasattr(m, "do_not_compile")],
        "graphs": getattr(dispatcher, "keys_initialized", None),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "threads": sorted(t.name for t in threading.enumerate() if "lensvllm" in t.name),
        "interrupt": repr(signal.getsignal(signal.SIGINT)),
        "files": len(os.listdir("/proc/self/fd")),
    }


def compilations(worker):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compile_cache(worker):
    """For each file in which vLLM has saved compiled code, whether it holds a tap."""
    from vllm import envs

    files = Path(envs.VLLM_CACHE_ROOT).rglob("model")
    return {str(f): b"lensvllm" in f.read_bytes() for f in files if f.is_file()}


def process_id(worker):
    return os.getpid()


def resident_bytes(worker):
    import psutil

    return psutil.Process().memory_info().rss


def spooled_bytes(worker):
    (block,) = worker._lensvllm_state.blocks._blocks.values()
    recorder = block.recorder
    return recorder and sum(sizes["rows"] for _, sizes in recorder.spool.extent())


def open_marks(worker):
    return list(worker._lensvllm_state.blocks._blocks)


def forget_model(worker):
    if state := vars(worker).get("_lensvllm_state"):
        state.model = None


def findings(worker):
    model = worker._lensvllm_state.model
    return model.findings() | model.details()


def patch(worker, target, value):
    """Set a module's attribute, or with a name in capitals a variable, until ``unpatch``."""
    import pytest

    patches = vars(worker).setdefault("test_patches", pytest.MonkeyPatch())
    if target.isupper():
        patches.setenv(target, value)
    else:
        patches.setattr(target, value)


def unpatch(worker):
    if patches := vars(worker).pop("test_patches", None):
        patches.undo()


def average_partial_sums(worker):
    """Make ``shims/partial_sums.py`` a model whose norms read the mean of the ranks' parts."""
    from tests.support.shims.partial_sums import _forward_fused

    def averaged(norm, hidden, residual):
        return _forward_fused(norm, hidden / 2, residual)

    patch(worker, "tests.support.shims.partial_sums._forward_fused", averaged)
    forget_model(worker)


def hide_spool(worker, folder):
    """Spool under a path that leads elsewhere in any other process, as on another host."""
    patch(worker, "LENSVLLM_SPOOL_DIR", "/proc/self/cwd/spool")
    worker.test_patches.chdir(folder)


def fail_from_step(worker, first_step, how, rank=0):
    """From that step of a capture on, a tap raises, is bypassed, or finds the disk full."""
    from lensvllm.engine.worker.site_block import SiteBlock

    record = SiteBlock._record_plain

    def failing(block, number, *rest):
        if block.recorder._step < first_step or worker.rank != rank:
            record(block, number, *rest)
        elif how == "raise":
            raise ZeroDivisionError("planted in a tap")
        elif how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif number != 1:
            record(block, number, *rest)

    patch(worker, "lensvllm.engine.worker.site_block.SiteBlock._record_plain", failing)


def fail_to_start(worker, rank):
    if worker.rank == rank:
        patch(worker, "lensvllm.engine.worker.open_blocks.OpenBlocks._install", lambda *_: 1 / 0)


def drop_plugin(worker, rank):
    from vllm.v1.worker.worker_base import WorkerBase

    patch(worker, "LENSVLLM_TEST", "1")
    if worker.rank == rank:
        worker.test_patches.delattr(WorkerBase, "lensvllm_call")
