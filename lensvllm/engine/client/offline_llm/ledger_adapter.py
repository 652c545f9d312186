"""Feeding a block's ledger from a ``vllm.LLM``."""

from __future__ import annotations

from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from typing import Any

from lensvllm.engine.client.chat_templates import ChatTemplates, Rendered, chat_of
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.ledger_adapter import LedgerAdapter
from lensvllm.engine.client.request_ledger import LedgerOwner, Roles, chat_roles
from lensvllm.engine.client.vocabulary import engine_vocabulary
from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.rpc import lost_engine
from lensvllm.errors import UnsupportedError
from lensvllm.plan.arguments import require_valid_texts


class OfflineAdapter(LedgerAdapter):
    """Every request that the LLM is given belongs to the block, until ``undo`` closes."""

    def __init__(self, llm: Any, block: LedgerOwner, undo: ExitStack) -> None:
        super().__init__(engine := llm.llm_engine, block, undo)
        self._vocabulary = engine_vocabulary(engine)
        self._templates: ChatTemplates | None = None
        self._rendered: Rendered = []
        self._roles: Roles | None = None
        wrap(undo, engine.renderer, "render_chat", self._render_chat)
        wrap(undo, engine, "add_request", self._add_prompt)
        wrap(undo, engine, "step", self._step)
        wrap(undo, engine.output_processor, "add_request", self._note_request)
        for render in ("_preprocess_cmpl_one", "_preprocess_chat_one"):
            if hasattr(llm, render):
                wrap(undo, llm, render, _render_valid_text)
        if hasattr(llm, "beam_search"):
            wrap(undo, llm, "beam_search", _refuse_beam_search)

    def abort(self) -> int:
        """Abort the block's unfinished requests, even if the engine is past hearing of it."""
        unfinished = self._tracker.unfinished.values()
        count, own = len(unfinished), {i for r in unfinished for i in (r.request_id, r.parent_id)}
        abort_requests(self._engine, own)
        self._tracker.forget()
        return count

    def _add_prompt(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._block.raise_failure()
        with deferred_interrupt():
            return original(*args, **kwargs)

    def _render_chat(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._templates = self._templates or ChatTemplates(self._engine)
        result, self._rendered = self._templates.render(original, *args, **kwargs)
        return result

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
                self._tracker.note_output(output.request_id, output)
            self._block.after_step(None)
            return outputs

    def _note_request(
        self, original: Any, request: Any, text: Any, parent: Any = None, sample: int = 0
    ) -> None:
        if sample == 0:
            chat, self._rendered = chat_of(self._rendered, request.prompt_token_ids), []
            self._roles = chat_roles(self._vocabulary, chat)
        add = partial(original, request, text, parent, sample)
        self._submit(add, (request.external_req_id, sample), request, text, parent, self._roles)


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
