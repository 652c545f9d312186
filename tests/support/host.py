"""The far side of ``engines.Host``: the fork server, and the hosts that it forks."""

import ast
import asyncio
import contextlib
import faulthandler
import gc
import importlib
import importlib.machinery
import inspect
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

import cloudpickle
import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from tests.support.async_requests import RUNNER, answers
from tests.support.engines import Unavailable
from tests.support.hub import fetch
from tests.support.releases import installed

# Never lensvllm itself: it must reach an engine through its entry point, as it does for users.
PRELOAD = (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.executor.multiproc_executor",
    "vllm.model_executor.layers.fused_moe",
    "vllm.model_executor.models.mixtral",
    "vllm.model_executor.models.transformers",
    "transformers.models.mixtral.modeling_mixtral",
    "xarray",
    "zarr",
    "dask.array",
)


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    """Gives the tests' failed assertions their values, as pytest does."""

    def get_code(self, fullname):
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if not name.startswith("tests."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec


def _take_shortcuts():
    """Fork where vLLM's CPU platform would start a new interpreter and import everything again."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: get_context("fork")
    return lambda: setattr(multiprocessing, "get_context", get_context)


def _allow_async_scheduling():
    """The CPU platform turns it off, though the V2 runner and the scheduler can run it."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_but_keep_it(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(update_but_keep_it)


def _set_up(engine):
    os.environ.update(engine.environment())
    if engine.on_hub:
        fetch(engine.model)
    import torch

    cpu = installed()[1]
    if cpu and "/" in engine.model:
        threads = max(1, len(os.sched_getaffinity(0)) // engine.workers)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    if cpu and engine.options.get("async_scheduling"):
        _allow_async_scheduling()


def _run_server(served, words):
    _set_up(served)
    if installed()[1] and not served.spawn:
        _take_shortcuts()
    if not served.opts_in:
        # As `vllm serve`, which the CPU build cannot start by that name.
        sys.argv[1:] = ["--model", *words]
        runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
        return
    from lensvllm.cli import main

    main(["serve", *words])


def _build(engine):
    _set_up(engine)
    from vllm import LLM, SamplingParams

    arguments, cpu = engine.arguments(), installed()[1]
    with contextlib.ExitStack() as undo:
        if cpu and not engine.spawn:
            undo.callback(_take_shortcuts())
        llm = _async_llm(arguments) if engine.is_async else LLM(**arguments)
    if cpu and engine.compiled:
        # The quick CPU set-up skips vLLM's warm-up, and a graph first traced on one row keeps it.
        prompts = [{"prompt_token_ids": [5, 6, 7]}] * 2
        if engine.is_async:
            RUNNER.run(answers(llm, prompts, 1))
        elif llm.model_config.runner_type == "pooling":
            llm.embed(prompts, use_tqdm=False)
        else:
            llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    return llm


def _async_llm(arguments):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments, disable_log_stats=True))


async def _is_idle(engine):
    with contextlib.suppress(Exception):
        await asyncio.wait_for(engine.collective_rpc("check_health"), 5)
        return not engine.errored and not engine.output_processor.has_unfinished_requests()
    return False


def _usable(llm):
    """Whether the next test would find a live, idle engine."""
    if not hasattr(llm, "llm_engine"):
        return RUNNER.run(_is_idle(llm))
    replies = []

    def probe():
        with contextlib.suppress(Exception):
            llm.collective_rpc("check_health")
            replies.append(not llm.llm_engine.has_unfinished_requests())

    # vLLM's client waits for ever for the reply of a core that dies during the call.
    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(5)
    return replies == [True]


def _failure():
    info = pytest.ExceptionInfo.from_current()
    if isinstance(info.value, Unavailable):
        return "unavailable", str(info.value)
    info.traceback = info.traceback.filter(lambda e: e.path != Path(__file__)) or info.traceback
    return "error", (info.exconly(tryshort=True), str(info.getrepr(style="short")))


def _serve(connection):
    if isinstance(wanted := cloudpickle.loads(connection.recv_bytes()), tuple):
        try:
            _run_server(*wanted)
        except BaseException:
            traceback.print_exc()
        return
    try:
        llm = _build(wanted)
    except BaseException:
        connection.send_bytes(cloudpickle.dumps((*_failure(), False)))
        return
    connection.send_bytes(cloudpickle.dumps(("ok", None, True)))
    while True:
        payload = connection.recv_bytes()
        try:
            if (call := cloudpickle.loads(payload)) is None:
                break
            function, args, kwargs = call
            reply = cloudpickle.dumps(("ok", function(llm, *args, **kwargs), _usable(llm)))
        except BaseException:
            reply = cloudpickle.dumps((*_failure(), _usable(llm)))
        connection.send_bytes(reply)
    getattr(llm, "llm_engine", llm).engine_core.shutdown()


def run_test(llm, module, name, arguments, local):
    """Call a test function. Return its (outcome, reason) and its warnings, or raise."""
    function = getattr(importlib.import_module(module), name)
    outcome = None
    print(f"===== {module}::{name} at {time.strftime('%X')}")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        here = {"llm": llm, "monkeypatch": patch}
        try:
            called = function(**arguments, **{key: here[key] for key in local})
            if inspect.iscoroutine(called):
                RUNNER.run(called)
        except pytest.skip.Exception as skipped:
            outcome = "skip", skipped.msg
        except pytest.xfail.Exception as expected:
            outcome = "xfail", expected.msg
    # Only built-in categories travel, so that pytest's process need not import torch.
    builtin = [next(c for c in w.category.__mro__ if c.__module__ == "builtins") for w in caught]
    return outcome, [
        (str(w.message), category, w.filename, w.lineno)
        for w, category in zip(caught, builtin, strict=True)
    ]


def _become_host(handle, log_path):
    os.setsid()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A host is killed rather than left to tidy up, so its files go where the client deletes them.
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.dirname(log_path)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(handle, False)
    connection = Connection(handle)
    # A worker that kept this open would hide the host's death.
    os.register_at_fork(after_in_child=connection.close)
    sys.meta_path.insert(0, _RewritingLoader)
    try:
        _serve(connection)
    finally:
        os._exit(0)


def main():
    control = Connection(int(sys.argv[1]))
    os.fsync = os.fstat  # As in conftest.py.
    # On a GPU an import may start CUDA, which does not survive a fork.
    if installed()[1]:
        for name in PRELOAD:
            importlib.import_module(name)
        gc.freeze()
    hosts = []
    with contextlib.suppress(EOFError, OSError):
        while True:
            log_path, handle = control.recv(), recv_handle(control)
            if (pid := os.fork()) == 0:
                control.close()
                _become_host(handle, log_path)
            os.close(handle)
            hosts.append(pid)
            control.send(pid)
    # The client has gone, perhaps killed, so nobody else will end its engines.
    for pid in hosts:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
