"""The harness must never turn a failure, a crash or a hang into a pass."""

import os
import signal
import time

import psutil
import pytest

from tests.support.engines import Engine, Host, HostError

LLAMA = Engine("llama")


def generate(llm):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
    return list(llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids)


def fail(llm):
    print("a line in the log")
    tokens = generate(llm)
    assert len(tokens) == 4


def test_engines_are_equal_only_if_every_option_is():
    assert len({LLAMA.but(options={"seed": seed}) for seed in (1, 1, 2)}) == 2


@pytest.mark.starts_engine
def test_failure_comes_back_with_its_values_and_the_log_and_spares_the_engine():
    with Host(LLAMA) as host:
        pid = host.pid
        with pytest.raises(HostError, match=r"(?s)assert 3 == 4.*a line in the log"):
            host.run(fail)
        assert host.pid == pid


@pytest.mark.starts_engine
def test_hang_and_crash_are_errors_and_the_engine_starts_again():
    with Host(LLAMA) as host:
        tokens = host.run(generate)
        with pytest.raises(HostError, match=r"more than 0\.2 s"):
            host.run(lambda llm: time.sleep(60), timeout=0.2)
        with pytest.raises(HostError, match="died"):
            host.run(lambda llm: os.kill(os.getpid(), signal.SIGKILL))
        assert host.run(generate) == tokens


@pytest.mark.starts_engine
def test_engine_whose_core_was_killed_is_replaced_and_leaves_no_process():
    def kill_core(llm):
        (core,) = llm.llm_engine.engine_core.resources.engine_manager.processes
        core.kill()

    with Host(LLAMA.but(multiprocess=True)) as host:
        processes = psutil.Process(host.pid).children(recursive=True)
        host.run(kill_core)
        assert len(host.run(generate)) == 3
    assert processes
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)


@pytest.mark.engine(LLAMA)
@pytest.mark.xfail(strict=True, reason="shows that the body's failure reaches pytest")
def test_marked_test_that_fails_in_the_host_fails_here(llm):
    assert len(generate(llm)) == 4
