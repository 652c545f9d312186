"""Running prompts on the user's engine, for jobs that choose their own settings."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.quiet_params import quiet_params
from lensvllm.errors import UnsupportedError, WrongTypeError


def require_generation(client: Client, job: str = "this job", otherwise: str = "") -> None:
    if "generate" not in client.supported_tasks():
        raise UnsupportedError(
            f"{client.model} was loaded for pooling, and {job} must generate. "
            f"Build the LLM with runner='generate'{otherwise}."
        )


def one_sample_params(params: Any, max_tokens: int) -> Any:
    """The user's ``SamplingParams``, or else greedy ones."""
    from vllm import SamplingParams

    if params is None:
        return SamplingParams(temperature=0, max_tokens=max_tokens)
    if not isinstance(params, SamplingParams) or params.n != 1 or not params.detokenize:
        raise WrongTypeError(
            "params must be one vllm.SamplingParams, with n=1 and detokenize=True."
        )
    return params


def read_prompts(client: Client, prompts: Sequence[Any]) -> None:
    """Run these token ids, or dicts of vLLM's, through the model, and no more."""
    from vllm import SamplingParams

    if prompts:
        params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        given = [
            one if isinstance(one, dict) else {"prompt_token_ids": np.asarray(one).tolist()}
            for one in prompts
        ]
        client.llm.generate(given, params, use_tqdm=False)


def run_greedy(client: Client, prompts: list[Any], max_tokens: int) -> list[Any]:
    """Exactly ``max_tokens`` greedy tokens for each prompt, with every token's log-probability."""
    from vllm import SamplingParams

    require_generation(client)
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    outputs = []
    for is_chat, some in groupby(prompts, lambda prompt: isinstance(prompt, list)):
        run = client.llm.chat if is_chat else client.llm.generate
        outputs += run(list(some), params, use_tqdm=False)
    return outputs


def run_forced(client: EngineClient, prompts: list[list[int]], max_tokens: int) -> None:
    """Go on with the same tokens whatever the model computes. A pooling model only reads."""
    params = quiet_params(
        client, max_tokens=max_tokens, ignore_eos=True, allowed_token_ids=prompts[0][:1]
    )
    client.run([{"prompt_token_ids": ids} for ids in prompts], params)


def next_token_logprobs(output: Any) -> np.ndarray:
    """For each row of a request, the log-probability that vLLM gave the following token."""
    sample = output.outputs[0]
    tokens = [*output.prompt_token_ids[1:], *sample.token_ids]
    tables = [*output.prompt_logprobs[1:], *sample.logprobs]
    return np.array([table[token].logprob for token, table in zip(tokens, tables, strict=True)])
