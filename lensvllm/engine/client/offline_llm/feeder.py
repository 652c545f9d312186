"""Keeping the user's engine busy from a stream of prompts, one prompt at a time."""

from __future__ import annotations

import json
import re
from typing import Any

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import require_generation
from lensvllm.engine.client.request_settings import changed_settings
from lensvllm.errors import LensError, UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import plain
from lensvllm.store.request import require_storable

# The renderer and the input processor each word this in their own way, and share no class for it.
_DOES_NOT_FIT = re.compile(r"maximum (model|context) length|prompt cannot be empty")
_BATCHES_AHEAD = 2


class Feeder:
    def __init__(self, client: Client, params: Any) -> None:
        """Without ``params``, the engine reads each prompt and stops at its first token."""
        from vllm import SamplingParams

        require_generation(client, "collect()", ", or call llm.embed() inside capture()")
        if params is not None and not isinstance(params, SamplingParams):
            raise WrongTypeError(
                f"params must be one vllm.SamplingParams for all prompts, not a "
                f"{type(params).__name__}. Leave it out to read the prompts without generating."
            )
        self._client = client
        self.settings = describe_params(params)
        if params is None:
            self._params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        else:
            self._params = params.clone()
        self.samples: int = self._params.n
        self.longest: int = client.config.model_config.max_model_len - 1
        """The most tokens that a prompt may have."""
        self.was_empty = False
        """Whether the last prompt that did not fit had no tokens. A tokenizer may drop spaces."""
        self._window = _BATCHES_AHEAD * client.config.scheduler_config.max_num_seqs

    @property
    def is_busy(self) -> bool:
        return bool(self._client.engine.has_unfinished_requests())

    @property
    def has_room(self) -> bool:
        """A second batch waits behind the running one, so the scheduler never runs short."""
        return bool(self._client.engine.get_num_unfinished_requests() < self._window)

    def submit(self, index: int, prompt: Any) -> bool:
        """Queue a text, a dict or a conversation. Returns ``False`` if it is too long or empty."""
        llm = self._client.llm
        try:
            if isinstance(prompt, list):
                # A finished conversation that is only read needs no opening for another answer.
                opens = self.settings is not None or prompt[-1]["role"] != "assistant"
                llm.enqueue_chat(
                    [prompt], self._params, use_tqdm=False, add_generation_prompt=opens
                )
            else:
                llm.enqueue([prompt], self._params, use_tqdm=False)
        except LensError:
            raise
        except Exception as error:
            if said := _DOES_NOT_FIT.search(str(error)):
                self.was_empty = said[0].endswith("empty")
                return False
            raise UsageError(
                f"vLLM refuses prompt {index} ({type(error).__name__}: {error}). Mend it or the "
                "params, and call collect() again to go on from there."
            ) from error
        return True

    def queued_lengths(self) -> list[tuple[int, int]]:
        """For each unfinished request, its prompt's length and the least that it will generate."""
        params, states = self._params, self._client.engine.output_processor.request_states
        least = (params.max_tokens if params.ignore_eos else params.min_tokens) or 1
        lengths = [len(state.prompt_token_ids) for state in states.values()]
        return [(length, min(least, self.longest + 1 - length)) for length in lengths]

    def step(self) -> None:
        self._client.engine.step()


def build_engine(model: str, options: dict[str, Any]) -> Any:
    """An ``LLM`` for the command line."""
    vllm = _vllm()
    try:
        return vllm.LLM(model, **options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"vLLM cannot load {model!r} ({type(error).__name__}: {error}). Check the model's "
            "name and the --engine options; vLLM's log above may say more."
        ) from error


def build_params(options: dict[str, Any]) -> Any:
    """``SamplingParams`` for the command line."""
    vllm = _vllm()
    try:
        return vllm.SamplingParams(**options)
    except Exception as error:
        raise UsageError(f"vLLM refuses the sampling settings {options}: {error}") from error


def _vllm() -> Any:
    try:
        import vllm
    except ImportError as error:
        raise UnsupportedError(
            f"This command needs vLLM, which cannot be imported ({error}). Run: lensvllm doctor"
        ) from error
    return vllm


def describe_params(params: Any) -> dict[str, Any] | None:
    """What differs from vLLM's defaults, as plain data; ``None`` if nothing is generated."""
    if params is None:
        return None
    changed = changed_settings(params)
    require_storable(changed)
    if bias := changed.get("logit_bias"):
        changed["logit_bias"] = {plain(token): value for token, value in bias.items()}
    return dict(json.loads(json.dumps(changed, default=_plain), parse_constant=str))


def same_params(one: dict[str, Any] | None, other: dict[str, Any] | None) -> bool:
    """Whether two descriptions agree, though vLLM may have checked the params of only one."""
    return one == other or _comparable(one) == _comparable(other)


def _comparable(described: dict[str, Any] | None) -> dict[str, Any] | None:
    """vLLM's check rewrites the caller's own object.

    It turns a structured output's ``choice`` into a ``grammar``, and pads
    ``prompt_logprob_token_ids``, which has no bearing on the rows or the output.
    """
    if described is None:
        return None
    kept = {name: value for name, value in described.items() if name != "prompt_logprob_token_ids"}
    if (structured := kept.get("structured_outputs")) and structured.get("choice"):
        from vllm.v1.structured_output.utils import choice_as_grammar

        grammar = choice_as_grammar(structured["choice"])
        kept["structured_outputs"] = structured | {"choice": None, "grammar": grammar}
    return kept


def _plain(value: Any) -> Any:
    """The same in every process, which a ``repr`` with an address or a set's order is not."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if hasattr(value, "__dict__"):
        return {name: part for name, part in vars(value).items() if not name.startswith("_")}
    return repr(value)
