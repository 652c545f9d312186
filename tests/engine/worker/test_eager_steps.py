"""A compiled engine's eager steps take vLLM's fused kernels, and no more memory than it left."""

from collections import Counter

import pytest
import torch

from lensvllm import Hook, capture, intervene
from lensvllm.engine.worker import step_budget
from lensvllm.engine.worker.fused_kernels import FusedKernels
from tests.compiled_taps.test_compile_taps import INDUCTOR
from tests.support.fleet import MIXTRAL_HERE
from tests.support.truth import assert_matches, generate, token_prompt


def profile(llm, rows):
    """The operations of one eager prefill, and the most bytes that it holds at a time."""
    with (
        intervene(llm, Hook(lambda rows: None, layers=0)),
        torch.profiler.profile(profile_memory=True) as profiler,
    ):
        generate(llm, [token_prompt(rows)], 1)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    held = torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0)
    return Counter(event.name() for event in events), int(held.max())


@pytest.mark.engine(INDUCTOR, timeout=600)
def test_norms_and_activations_are_one_kernel_each(llm, monkeypatch):
    layers = llm.model_config.get_total_num_hidden_layers()
    operations, peak = profile(llm, 500)
    monkeypatch.setattr(FusedKernels, "switch_on", lambda *_: None)
    spelled_out, larger_peak = profile(llm, 500)
    assert operations["_C::fused_add_rms_norm"] == 2 * layers
    assert operations["_C::silu_and_mul"] == layers
    assert not operations["aten::rsqrt"]
    assert spelled_out["aten::rsqrt"] > 2 * layers
    assert peak < larger_peak


def step_sizes(llm):
    sizes = []
    runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
    with pytest.MonkeyPatch.context() as patch:
        execute = runner.execute_model

        def counted(scheduled, *rest, **options):
            sizes.append(scheduled.total_num_scheduled_tokens)
            return execute(scheduled, *rest, **options)

        patch.setitem(vars(runner), "execute_model", counted)
        llm.reset_prefix_cache()
        return generate(llm, [token_prompt(200)], 1), sizes


@pytest.mark.engine(MIXTRAL_HERE)
def test_eager_steps_are_half_as_large_until_the_block_ends(llm, engine, monkeypatch):
    monkeypatch.setattr(step_budget, "LEAST_ROWS", 1)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    print(scheduler.block_size, scheduler.max_num_scheduled_tokens)
    with capture(llm) as trace:
        outputs, sizes = step_sizes(llm)
    assert_matches(trace, outputs, engine.path)
    assert max(sizes) == 32
    assert max(step_sizes(llm)[1]) == 64
