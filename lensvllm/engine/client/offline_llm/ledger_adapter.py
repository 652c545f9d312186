"""Feeding a block's ledger from a ``vllm.LLM``, and marking its requests for the workers."""

from __future__ import annotations

from collections.abc import Container
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.chat_roles import Chat, ChatRoles
from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.client.request_settings import request_settings
from lensvllm.engine.client.vocabulary import engine_vocabulary
from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.protocol import mark_request
from lensvllm.engine.rpc import lost_engine
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.arguments import require_valid_texts
from lensvllm.store.request import Request

Key = tuple[str, int]
"""How outputs name a request: its external id, and the sample."""


@dataclass
class _Output:
    """What an unfinished request has generated so far."""

    request_id: str
    parent_id: str | None
    in_deltas: bool
    chat: Chat | None
    token_ids: list[int] = field(default_factory=list)
    text: str = ""


class LedgerAdapter:
    """Every request that the LLM is given belongs to the block, until ``undo`` closes."""

    def __init__(self, llm: Any, block: LedgerOwner, undo: ExitStack) -> None:
        self._engine = engine = llm.llm_engine
        self._block, self._ledger = block, block.ledger
        self._outputs: dict[Key, _Output] = {}
        self._roles = ChatRoles(llm, engine_vocabulary(engine), undo)
        self._chat: Chat | None = None
        wrap(undo, engine, "add_request", self._add_prompt)
        wrap(undo, engine, "step", self._step)
        wrap(undo, engine.output_processor, "add_request", self._note_request)
        wrap(undo, engine.output_processor, "abort_requests", self._note_abort)
        for render in ("_preprocess_cmpl_one", "_preprocess_chat_one"):
            if hasattr(llm, render):
                wrap(undo, llm, render, _render_valid_text)
        if hasattr(llm, "beam_search"):
            wrap(undo, llm, "beam_search", _refuse_beam_search)

    def abort(self) -> None:
        """Abort the block's unfinished requests, even if the engine is past hearing of it."""
        own = {i for one in self._outputs.values() for i in (one.request_id, one.parent_id)}
        abort_requests(self._engine, own)
        for key in list(self._outputs):
            self._ledger.finish(self._outputs.pop(key).request_id, "abort")

    def _add_prompt(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._block.raise_failure()
        with deferred_interrupt():
            return original(*args, **kwargs)

    def _step(self, original: Any) -> Any:
        with deferred_interrupt():
            try:
                outputs = original()
            except Exception as error:
                lost = lost_engine(error)
                lost.__cause__ = error
                self._block.after_step(lost)
                raise
            for output in outputs:
                self._note_output(output)
            self._block.after_step(None)
            return outputs

    def _note_request(
        self, original: Any, request: Any, text: Any, parent: Any = None, sample: int = 0
    ) -> None:
        if request.prompt_embeds is not None or request.prompt_token_ids is None:
            raise UnsupportedError(
                "lensvllm cannot record prompt embeddings (prompt_embeds): their rows have no "
                "token ids to be checked against. Pass text or prompt_token_ids."
            )
        key, params = (request.external_req_id, sample), request.params
        if key in self._outputs:
            raise UsageError(f"Two unfinished requests have the id {key[0]!r}. Make ids unique.")
        noted = Request(
            np.array(request.prompt_token_ids, np.int32),
            np.empty(0, np.int32),
            prompt_index=-1,
            sample=sample,
            prompt=text,
            lora=request.lora_request.lora_name if request.lora_request else "",
            settings=request_settings(params) | ({"n": parent.n} if parent else {}),
        )
        require_valid_texts(noted.prompt, "A prompt")
        require_valid_texts(noted.lora, "A LoRA adapter's name")
        runs = self._block.admit(noted)
        if sample == 0:
            self._chat = self._roles.take(request.prompt_token_ids)
        mark_request(request, self._block.mark, (self._ledger.next_number, runs))
        original(request, text, parent, sample)
        self._ledger.submit(request.request_id, noted, runs)
        ids = request.request_id, parent and parent.request_id
        self._outputs[key] = _Output(*ids, params.output_kind.name == "DELTA", self._chat)

    def _note_abort(self, original: Any, *args: Any, **kwargs: Any) -> list[str]:
        aborted: list[str] = original(*args, **kwargs)
        ids, states = set(aborted), self._engine.output_processor.request_states
        externals = {key[0] for key, one in self._outputs.items() if one.request_id in ids}
        # Samples that finished before their siblings were aborted are never reported.
        for key in [key for key in self._outputs if key[0] in externals]:
            if self._outputs[key].request_id not in states:
                self._ledger.finish(self._outputs.pop(key).request_id, "abort")
        return aborted

    def _note_output(self, output: Any) -> None:
        if not isinstance(output.outputs, list):
            if output.finished and (key := (output.request_id, 0)) in self._outputs:
                self._finish(key, "error" if getattr(output, "error", None) else "pooled")
            return
        for completion in output.outputs:
            if so_far := self._outputs.get(key := (output.request_id, completion.index)):
                if not so_far.in_deltas:
                    so_far.token_ids, so_far.text = [], ""
                so_far.token_ids += completion.token_ids
                so_far.text += completion.text
                if completion.finish_reason is not None:
                    self._finish(key, str(completion.finish_reason))

    def _finish(self, key: Key, reason: str) -> None:
        output = self._outputs.pop(key)
        request, ids = self._ledger.running[output.request_id].request, output.token_ids
        roles = self._roles.of(output.chat, request.prompt_ids, len(ids)) if output.chat else {}
        text = output.text if request.settings.get("detokenize", True) else None
        output_ids = np.array(ids, np.int32)
        self._ledger.finish(output.request_id, reason, output_ids=output_ids, output=text, **roles)


def abort_requests(engine: Any, only: Container[Any] | None = None) -> None:
    """By internal id, or all. If the engine has died, its client still forgets them."""
    # Given a parent together with its samples, vLLM would drop each sample twice, and fail.
    for name in ("request_states", "parent_requests"):
        table = getattr(engine.output_processor, name, ())
        if ids := [i for i in table if only is None or i in only]:
            engine.abort_request(ids, internal=True)


def _render_valid_text(original: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    """A tokenizer answers a lone surrogate with a ``TypeError`` about something else."""
    require_valid_texts(prompt, "A prompt")
    return original(prompt, *args, **kwargs)


def _refuse_beam_search(original: Any, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "lensvllm cannot follow beam search, which sends a new request for each beam at every "
        "step. Search outside the block, then capture the beams' token ids as prompts."
    )
