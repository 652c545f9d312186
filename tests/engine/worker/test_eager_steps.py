"""A compiled engine's eager steps take vLLM's fused kernels, and no more memory than it left."""

from collections import Counter
from functools import wraps

import pytest

from lensvllm import capture
from lensvllm.engine.worker import step_budget
from tests.support.fleet import INDUCTOR, LLAMA
from tests.support.truth import assert_matches, generate, token_prompt


def counted(calls, name, function):
    @wraps(function)
    def counting(*arguments, **options):
        calls[name] += 1
        return function(*arguments, **options)

    return counting


@pytest.mark.engine(INDUCTOR, timeout=600)
def test_eager_steps_alone_take_the_kernels_of_an_eager_engine(llm, engine, monkeypatch):
    """The CPU build has no fused kernels, so it is given counted ones, chosen as CUDA's are."""
    from vllm import ir
    from vllm.config import CompilationMode
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.platforms import current_platform

    def priorities(config):
        is_eager = config.compilation_config.mode == CompilationMode.NONE
        chosen = ["counted"] * is_eager + ["native"]
        return IrOpPriorityConfig.with_default(["native"], fused_add_rms_norm=chosen)

    calls, norm = Counter(), ir.ops.fused_add_rms_norm
    norm.register_impl("counted")(counted(calls, "norm", norm.impls["native"].impl_fn))
    forward = f"forward_{current_platform.device_type}"
    activation = counted(calls, "activation", getattr(SiluAndMul, forward))
    monkeypatch.setattr(SiluAndMul, forward, activation)
    monkeypatch.setattr(current_platform, "get_default_ir_op_priority", priorities)
    before = norm.get_priority()
    with capture(llm) as trace:
        calls.clear()
        outputs = generate(llm, "Hi", 1)
    generate(llm, "Hi", 1)
    assert_matches(trace, outputs, engine.path)
    assert calls == {"norm": 2 * 4, "activation": 4}
    assert norm.get_priority() == before


def step_sizes(llm, prompts):
    sizes = []
    runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
    with pytest.MonkeyPatch.context() as patch:
        execute = runner.execute_model

        def noting(scheduled, *rest, **options):
            sizes.append(scheduled.total_num_scheduled_tokens)
            return execute(scheduled, *rest, **options)

        patch.setitem(vars(runner), "execute_model", noting)
        llm.reset_prefix_cache()
        return generate(llm, prompts, 1), sizes


@pytest.mark.engine(LLAMA)
def test_eager_steps_are_half_as_large_until_the_block_ends(llm, engine, monkeypatch):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "max_num_scheduled_tokens", 600)
    monkeypatch.setattr(step_budget, "LEAST_ROWS", 1)
    prompts = [token_prompt(400, seed) for seed in range(2)]
    with capture(llm) as trace:
        outputs, sizes = step_sizes(llm, prompts)
    assert_matches(trace, outputs, engine.path)
    assert sizes == [300, 300, 200]
    assert step_sizes(llm, prompts)[1] == [600, 200]
