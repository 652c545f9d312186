import numpy as np
import pytest

from lensvllm.reference import load_model, reference_sites
from tests.support.engines import Engine


# vLLM runs GPT-NeoX through its Transformers back end, which rewrites the class in this process.
@pytest.mark.engine(Engine("gpt_neox", runner="v2"))
def test_reference_loads_beside_the_transformers_back_end_and_gives_its_logprobs(llm, engine):
    from vllm import SamplingParams

    ids = [17, 300, 42, 42, 511, 9, 260]
    expected = reference_sites(load_model(engine.path), ids)["next_logprob"]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)
    found = [step[i].logprob for step, i in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    np.testing.assert_allclose(found, expected[:-1], atol=1e-4)
