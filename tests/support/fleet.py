"""The engines that several test files share. Each distinct one costs a start."""

from tests.support.engines import Engine
from tests.support.inspector import INSPECTED

_SMALL_STEPS = {"max_num_batched_tokens": 64, "enable_prefix_caching": True, **INSPECTED}

# As users build them: compiled, with the engine in other processes.
MIXTRAL = Engine("mixtral", multiprocess=True, compiled=True, options=_SMALL_STEPS)
MIXTRAL_V2 = MIXTRAL.but(runner="v2")
MIXTRAL_035 = MIXTRAL.but(runner="0.35")
MIXTRALS = (MIXTRAL, MIXTRAL_V2, MIXTRAL_035)
ASYNC = MIXTRAL.but(is_async=True, options=_SMALL_STEPS | {"max_num_seqs": 8})
ASYNC_035 = ASYNC.but(runner="0.35", options=ASYNC.options | {"async_scheduling": True})

# In the test's own process, where the model can be looked at.
LLAMA = Engine("llama", compiled=True, options=INSPECTED)
LLAMAS = (LLAMA, LLAMA.but(runner="v2"), LLAMA.but(runner="0.35"))
MIXTRAL_HERE = Engine("mixtral", compiled=True, options=_SMALL_STEPS)
INDUCTOR = LLAMA.but(env={"VLLM_CPU_CI_ENV": "0"})
"""The other compiled engines run Dynamo's graph as it is, which starts much sooner."""
ADAPTED = Engine("llama", options={"enable_lora": True, "enable_prompt_embeds": True})
POOLING = Engine("llama", options={"runner": "pooling", "convert": "embed"})

TP = Engine("qwen2_moe", tp=2, compiled=True, options=INSPECTED)
PP = Engine("qwen2_moe", pp=2, options=INSPECTED)
EP = Engine("qwen2_moe", tp=2, ep=True, options=INSPECTED)

GRANITE = Engine("ibm-granite/granite-3.1-1b-a400m-instruct")
SMOLLM = Engine("HuggingFaceTB/SmolLM2-135M-Instruct")

SLOW = (ASYNC_035, GRANITE)
"""Their tests run only in ``make test-long``."""
