"""Jupyter's stop button, in a real kernel, with an LLM built as a user builds it."""

import os
import sys

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from lensvllm import open_trace
from tests.support.engines import Engine
from tests.support.truth import assert_values

ENGINE = Engine("mixtral")
BUILD = f"""
import tqdm
from vllm import LLM, SamplingParams
from lensvllm import capture

llm = LLM(**{ENGINE.arguments() | {"max_model_len": 1024}!r})
lengths = lambda *counts: [SamplingParams(max_tokens=n, ignore_eos=True) for n in counts]

class Announcing(tqdm.tqdm):
    def update(self, n=1):
        super().update(n)
        if self.n == 2:
            print("two have finished", flush=True)
"""
INTERRUPTED = """
with capture(llm, "first.zarr"):
    llm.generate(["a", "b", "c", "d"], lengths(2, 1000, 3, 1000), use_tqdm=Announcing)
"""
NEXT = """
assert not llm.llm_engine.has_unfinished_requests()
with capture(llm, "second.zarr"):
    assert len(llm.generate(["the next cell"], lengths(4))) == 1
"""


@pytest.mark.starts_engine
def test_an_interrupt_keeps_finished_requests_and_the_next_cell_works(tmp_path):
    manager = KernelManager(ip="127.0.0.1")
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command)
    manager.start_kernel(cwd=str(tmp_path), env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()

    def run(code):
        def interrupt_when_told(message):
            if "two have finished" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(
            code, timeout=400, output_hook=interrupt_when_told, stop_on_error=False
        )["content"]
        return reply.get("ename"), "\n".join(reply.get("traceback", []))

    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        assert run(BUILD) == (None, "")
        assert run(INTERRUPTED)[0] == "KeyboardInterrupt"
        assert run(NEXT) == (None, "")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    first, second = open_trace(tmp_path / "first.zarr"), open_trace(tmp_path / "second.zarr")
    assert (list(first.requests.prompt), first.complete) == (["a", "c"], False)
    assert (list(second.requests.prompt), second.complete) == (["the next cell"], True)
    assert_values(first, ENGINE.path)
    assert_values(second, ENGINE.path)
