"""Running copies of one prompt as one batch, and seeing how the engine really batched them."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import require_generation
from lensvllm.engine.client.offline_llm.ledger_adapter import abort_requests
from lensvllm.engine.client.request_ledger import LOST
from lensvllm.engine.client.support_checks import is_compiled
from lensvllm.errors import EngineError, UsageError, WrongTypeError

_CANDIDATES = 5


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    """For each generated token: its own log-probability and those of the likeliest, by id."""
    text: str = ""
    cached_tokens: int = 0
    together: int = 0
    """The most requests that got a token in a step in which this one did."""


class Batcher:
    def __init__(self, client: Client, params: Any, max_tokens: int | None) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        require_generation(client)
        if params is not None and not isinstance(params, SamplingParams):
            raise WrongTypeError(
                f"params must be one vllm.SamplingParams, not a {type(params).__name__}. Leave it "
                "out to decode greedily."
            )
        if params is not None and params.n != 1:
            raise UsageError(f"params has n={params.n}. Use n=1, and batch_sizes= for the copies.")
        most = client.config.model_config.max_logprobs
        if most == 0:
            raise UsageError(
                "This job reads log-probabilities, and the LLM was built with max_logprobs=0. "
                "Build it without."
            )
        self._client = client
        self.params = SamplingParams(temperature=0) if params is None else params.clone()
        self.params.max_tokens = max_tokens or self.params.max_tokens
        self.params.logprobs = _CANDIDATES if most < 0 else min(most, _CANDIDATES)
        # Asking for them would keep a request from reading the prefix cache.
        self.params.prompt_logprobs = self.params.skip_reading_prefix_cache = None
        # Each step's output then shows who took part in it.
        self.params.output_kind = RequestOutputKind.DELTA

    def run(
        self, prompts: list[list[int]], seed: int | None, salt: str | None = None
    ) -> list[Answer]:
        """Requests with one ``salt`` share a prefix cache of their own. Without, each is alone."""
        engine, mark = self._client.engine, secrets.token_hex(8)
        answers = {f"lensvllm-{mark}-{number}": Answer() for number in range(len(prompts))}
        try:
            # An engine in another process would start on the first before the last had come.
            with self._client.paused():
                for name, ids in zip(answers, prompts, strict=True):
                    params = self.params.clone()
                    params.seed = seed
                    # Company that stopped early would shrink the batch.
                    if ids != prompts[0]:
                        params.ignore_eos, params.stop, params.stop_token_ids = True, [], []
                    self._submit(name, ids, salt or secrets.token_hex(16), params)
            while engine.has_unfinished_requests():
                outputs = engine.step()
                for output in outputs:
                    _extend(answers[output.request_id], output, len(outputs))
        except BaseException:
            abort_requests(engine)
            raise
        return list(answers.values())

    def _submit(self, name: str, ids: list[int], salt: str, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError
        from vllm.inputs import tokens_input

        try:
            self._client.engine.add_request(name, tokens_input(ids, cache_salt=salt), params)
        except (VLLMValidationError, ValueError) as error:
            raise UsageError(f"vLLM refuses these params ({error}). Mend them.") from error


def _extend(answer: Answer, output: Any, together: int) -> None:
    (new,) = output.outputs
    if new.finish_reason in LOST:
        raise EngineError(f"vLLM ended a request with {new.finish_reason!r}. Its log says why.")
    answer.token_ids += new.token_ids
    answer.logprobs += [
        {i: one.logprob for i, one in table.items()} for table in new.logprobs or ()
    ]
    answer.text += new.text
    answer.cached_tokens = max(answer.cached_tokens, output.num_cached_tokens or 0)
    answer.together = max(answer.together, together)


def logprob_gap(own: dict[int, float], other: dict[int, float]) -> float:
    """The largest difference among the tokens that both tables have, and between their best."""
    values = [(own[token], other[token]) for token in own.keys() & other.keys()]
    a, b = np.array([*values, (max(own.values()), max(other.values()))]).T
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    # NaN on one side is as far as can be, and a maximum would pass over it.
    gaps = np.abs(a[differs] - b[differs])
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


def engine_traits(client: Client) -> dict[str, Any]:
    """What decides which causes of drift, and which remedies, this engine can have."""
    from vllm import envs
    from vllm.platforms import current_platform as platform

    model, scheduler = client.config.model_config, client.config.scheduler_config
    # vLLM has batch-invariant kernels for these devices only.
    has_kernels = platform.is_rocm() or platform.is_xpu()
    has_kernels = has_kernels or (platform.is_cuda() and platform.has_device_capability(80))
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "is_quantized": bool(model.quantization),
        "is_compiled": is_compiled(client.config),
        "has_cache": bool(client.config.cache_config.enable_prefix_caching),
        "can_be_invariant": bool(has_kernels),
        "is_invariant": bool(has_kernels and envs.VLLM_BATCH_INVARIANT),
        "largest_batch": min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
    }
