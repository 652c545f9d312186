"""Marking a block's requests for the workers, and telling its ledger what becomes of them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.client.request_settings import request_settings
from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.protocol import mark_request
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.arguments import require_valid_texts
from lensvllm.store.request import Request

Key = tuple[str, int]
"""How outputs name a request: the name of its prompt, and the sample."""
Roles = Callable[[np.ndarray, int], dict[str, np.ndarray]]
"""From a prompt's ids and an output's length to the ``roles`` and ``turns`` of a ``Request``."""


@dataclass
class _Output:
    """What an unfinished request has generated so far."""

    request_id: str
    parent_id: str | None
    in_deltas: bool
    roles: Roles | None
    token_ids: list[int] = field(default_factory=list)
    text: str = ""


class LedgerAdapter:
    """A subclass finds the requests and outputs of one kind of engine, and passes them here."""

    def __init__(self, engine: Any, block: LedgerOwner, undo: ExitStack) -> None:
        self._engine, self._block, self._ledger = engine, block, block.ledger
        self._outputs: dict[Key, _Output] = {}
        wrap(undo, engine.output_processor, "abort_requests", self._note_abort)

    def _submit(
        self,
        add: Callable[[], None],
        key: Key,
        request: Any,
        text: str | None,
        parent: Any,
        roles: Roles | None = None,
        api_id: str = "",
    ) -> None:
        """Mark an ``EngineCoreRequest``, and ``add`` it to the engine, unless it is refused."""
        if request.prompt_embeds is not None or request.prompt_token_ids is None:
            raise UnsupportedError(
                "lensvllm cannot record prompt embeddings (prompt_embeds): their rows have no "
                "token ids to be checked against. Pass text or prompt_token_ids."
            )
        if key in self._outputs:
            raise UsageError(f"Two unfinished requests have the id {key[0]!r}. Make ids unique.")
        if request.request_id in self._ledger.live:
            raise UsageError(
                f"The rows of an earlier request are still kept under the id {key[0]!r}. Make ids "
                "unique, or unset VLLM_DISABLE_REQUEST_ID_RANDOMIZATION."
            )
        noted = Request(
            np.array(request.prompt_token_ids, np.int32),
            np.empty(0, np.int32),
            prompt_index=-1,
            sample=key[1],
            prompt=text,
            lora=request.lora_request.lora_name if request.lora_request else "",
            settings=request_settings(request.params) | ({"n": parent.n} if parent else {}),
            api_id=api_id,
        )
        require_valid_texts(noted.prompt, "A prompt")
        require_valid_texts(noted.lora, "A LoRA adapter's name")
        require_valid_texts(noted.api_id, "A request's id")
        with self._ledger.lock:
            runs = self._block.admit(noted)
            mark_request(request, self._block.mark, (self._ledger.next_number, runs))
            add()
            self._ledger.submit(request.request_id, noted, runs)
        ids = request.request_id, parent and parent.request_id
        self._outputs[key] = _Output(*ids, request.params.output_kind.name == "DELTA", roles)

    def _note_abort(self, original: Any, *args: Any, **kwargs: Any) -> list[str]:
        aborted: list[str] = original(*args, **kwargs)
        ids, states = set(aborted), self._engine.output_processor.request_states
        names = {key[0] for key, one in self._outputs.items() if one.request_id in ids}
        # Samples that finished before their siblings were aborted are never reported.
        for key in [key for key in self._outputs if key[0] in names]:
            if self._outputs[key].request_id not in states:
                self._ledger.finish(self._outputs.pop(key).request_id, "abort")
        return aborted

    def _note_output(self, name: str, output: Any) -> None:
        if not isinstance(output.outputs, list):
            if output.finished and (key := (name, 0)) in self._outputs:
                self._finish(key, "error" if getattr(output, "error", None) else "pooled")
            return
        for completion in output.outputs:
            if so_far := self._outputs.get(key := (name, completion.index)):
                is_last = completion.finish_reason is not None
                if so_far.in_deltas or is_last:
                    so_far.token_ids += completion.token_ids
                    so_far.text += completion.text
                if is_last:
                    self._finish(key, str(completion.finish_reason))

    def _finish(self, key: Key, reason: str) -> None:
        output = self._outputs.pop(key)
        request, ids = self._ledger.running[output.request_id].request, output.token_ids
        roles = output.roles(request.prompt_ids, len(ids)) if output.roles else {}
        text = output.text if request.settings.get("detokenize", True) else None
        output_ids = np.array(ids, np.int32)
        self._report(output.request_id, reason, output_ids=output_ids, output=text, **roles)

    def _report(self, request_id: str, reason: str, **output: Any) -> None:
        self._ledger.finish(request_id, reason, **output)

    def _forget_unfinished(self) -> None:
        for key in list(self._outputs):
            self._ledger.finish(self._outputs.pop(key).request_id, "abort")
