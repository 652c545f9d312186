"""Keeping the user's engine busy from a stream of prompts, one prompt at a time."""

from __future__ import annotations

import json
import re
from typing import Any

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.quiet_params import quiet_params
from lensvllm.engine.client.request_settings import changed_settings
from lensvllm.errors import LensError, UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import is_several, items, most_for, plain, short
from lensvllm.plan.prompt_arguments import chat_options
from lensvllm.store.request import require_storable

# The renderer and the input processor each word this in their own way, and share no class for it.
_DOES_NOT_FIT = re.compile(r"maximum (model|context) length|prompt cannot be empty")
_BATCHES_AHEAD = 2


class Feeder:
    def __init__(self, client: Client, params: Any, adapters: Any = None) -> None:
        """Without ``params``, the engine reads each prompt and stops at its first token.

        Each of ``params`` and ``adapters`` is one for all prompts, or a list.
        """
        from vllm import PoolingParams, SamplingParams
        from vllm.lora.request import LoRARequest

        self._client, self._pools = client, "generate" not in client.supported_tasks()
        self._quiet = quiet_params(client)
        kind = PoolingParams if self._pools else SamplingParams
        self._params = _ForEach(params, "params", kind)
        self._adapters = _ForEach(adapters, "lora_request", LoRARequest, allows_none=True)
        if adapters is not None and client.config.lora_config is None:
            raise UsageError("lora_request needs an LLM that is built with enable_lora=True.")
        self.generates = params is not None and not self._pools
        self.only_reads = params is None and not self._pools
        self.lengths = {o.name: len(o.each) for o in (self._params, self._adapters) if o.each}
        """Of the arguments that are lists."""
        self.samples: int = 1
        if self.generates:
            self.samples, *others = {one.n for one in self._params.each or [params]}
            if others:
                raise UsageError("All params must have one n. Collect each n into its own store.")
        self.settings = {"for": "each prompt"} if self._params.each else describe_params(params)
        self.longest: int = client.config.model_config.max_model_len - (not self._pools)
        """The most tokens that a prompt may have."""
        self.was_empty = False
        """Whether the last prompt that did not fit had no tokens. A tokenizer may drop spaces."""
        self._window = _BATCHES_AHEAD * client.config.scheduler_config.max_num_seqs
        self._least_output = 0

    def own_settings(self, index: int) -> dict[str, Any]:
        """What a prompt runs with, besides ``settings``."""
        own: dict[str, Any] = (
            {"params": describe_params(self._params[index])} if self._params.each else {}
        )
        adapter = self._adapters[index]
        return own | ({"lora": adapter.lora_name} if adapter else {})

    @property
    def is_busy(self) -> bool:
        return bool(self._client.engine.has_unfinished_requests())

    @property
    def has_room(self) -> bool:
        """A second batch waits behind the running one, so the scheduler never runs short."""
        return bool(self._client.engine.get_num_unfinished_requests() < self._window)

    def submit(self, index: int, prompt: Any) -> bool:
        """Queue a text, a dict or a conversation. Returns ``False`` if it is too long or empty."""
        llm, adapter = self._client.llm, self._adapters[index]
        params = (self._params[index] or self._quiet).clone()
        if self.generates:
            self._least_output = (
                params.max_tokens if params.ignore_eos else params.min_tokens
            ) or 1
        # A finished conversation that is only read needs no opening for another answer.
        is_chat = isinstance(prompt, list)
        options = chat_options(prompt, "generate" if self.generates else "read") if is_chat else {}
        try:
            if self._pools:
                params.task = params.task or self._quiet.task
                render = llm._preprocess_chat_one if is_chat else llm._preprocess_cmpl_one
                llm._render_and_add_requests(
                    [render(prompt, **options)], [params], lora_requests=[adapter]
                )
            else:
                enqueue = llm.enqueue_chat if is_chat else llm.enqueue
                enqueue([prompt], params, use_tqdm=False, lora_request=adapter, **options)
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
        states, least = self._client.engine.output_processor.request_states, self._least_output
        lengths = [len(state.prompt_token_ids) for state in states.values()]
        return [(length, min(least, self.longest + 1 - length)) for length in lengths]

    def step(self) -> None:
        self._client.engine.step()


class _ForEach:
    """An argument that is one for all prompts, or a list with one for each."""

    def __init__(self, given: Any, name: str, kind: type, allows_none: bool = False) -> None:
        wanted = f"one vllm {kind.__name__}, or a list with one for each prompt"
        self.name, self._one, self.each = name, given, list[Any]()
        if is_several(given):
            self.each = items(given, name, wanted, most=most_for(given), ordered=True)
        own = [
            one
            for one in self.each or [given]
            if one is not None or (self.each and not allows_none)
        ]
        if not all(isinstance(one, kind) for one in own):
            raise WrongTypeError(f"For this LLM, {name} must be {wanted}, not {short(given)}.")

    def __getitem__(self, index: int) -> Any:
        return self.each[index] if self.each else self._one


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
