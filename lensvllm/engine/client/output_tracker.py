"""Following requests through vLLM's output processor, to their last token or their abort."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lensvllm.engine.client.media_notes import MediaNotes
from lensvllm.engine.client.request_settings import request_settings
from lensvllm.engine.monkeypatch import wrap
from lensvllm.errors import UnsupportedError
from lensvllm.plan.arguments import require_valid_texts
from lensvllm.store.request import Request

Key = tuple[str, int]
"""How outputs name a request: the name of its prompt, and the sample."""
Report = Callable[..., None]
"""Takes a finish reason and, unless it was aborted, the ``output_ids`` and ``output``."""


def as_request(
    request: Any, text: str | None, parent: Any, sample: int, api_id: str, media: MediaNotes
) -> Request:
    """What is stored of an ``EngineCoreRequest`` that has not run yet. Raises if it cannot be."""
    if request.prompt_embeds is not None or request.prompt_token_ids is None:
        raise UnsupportedError(
            "lensvllm cannot record prompt embeddings (prompt_embeds): their rows have no "
            "token ids to be checked against. Pass text or prompt_token_ids."
        )
    noted = Request(
        np.array(request.prompt_token_ids, np.int32),
        np.empty(0, np.int32),
        prompt_index=-1,
        sample=sample,
        prompt=text,
        lora=request.lora_request.lora_name if request.lora_request else "",
        settings=request_settings(request.params) | ({"n": parent.n} if parent else {}),
        api_id=api_id,
        **media.of(request),
    )
    require_valid_texts(noted.prompt, "A prompt")
    require_valid_texts(noted.lora, "A LoRA adapter's name")
    require_valid_texts(noted.api_id, "A request's id")
    return noted


@dataclass
class Unfinished:
    """What a request has generated so far."""

    request_id: str
    parent_id: str | None
    in_deltas: bool
    has_text: bool
    report: Report
    token_ids: list[int] = field(default_factory=list)
    text: str = ""


@dataclass(frozen=True)
class _Queue:
    """Stands in for an async request's queue of outputs."""

    put: Callable[[Any], None]


class OutputTracker:
    """Each request that it is given is reported exactly once."""

    def __init__(self, engine: Any, undo: ExitStack) -> None:
        self._processor = engine.output_processor
        self.unfinished: dict[Key, Unfinished] = {}
        self._is_aborting = False
        wrap(undo, self._processor, "abort_requests", self._note_abort)

    def track(self, key: Key, request: Any, parent: Any, report: Report) -> None:
        params, ids = request.params, (request.request_id, parent and parent.request_id)
        kinds = params.output_kind.name == "DELTA", getattr(params, "detokenize", True)
        self.unfinished[key] = Unfinished(*ids, *kinds, report)

    def watched(self, queue: Any, hold: Callable[[Any], None]) -> _Queue:
        """What to give vLLM in the place of an async request's queue.

        The last output goes to ``hold``, after the reports, and not to the queue.
        """
        return _Queue(partial(self._put, queue, hold))

    def note_output(self, name: str, output: Any) -> None:
        if not isinstance(output.outputs, list):
            if output.finished and (key := (name, 0)) in self.unfinished:
                self._finish(key, "error" if getattr(output, "error", None) else "pooled")
            return
        for completion in output.outputs:
            if so_far := self.unfinished.get(key := (name, completion.index)):
                is_last = completion.finish_reason is not None
                if so_far.in_deltas or is_last:
                    so_far.token_ids += completion.token_ids
                    so_far.text += completion.text
                if is_last:
                    self._finish(key, str(completion.finish_reason))

    def forget(self) -> int:
        """Report every unfinished request as aborted, and count them."""
        unfinished, self.unfinished = self.unfinished, {}
        for one in unfinished.values():
            one.report("abort")
        return len(unfinished)

    def _put(self, queue: Any, hold: Callable[[Any], None], output: Any) -> None:
        """An exception here would end the engine's output handler, for all its users."""
        if isinstance(output, Exception):
            for key in [key for key in self.unfinished if key[0] == queue.request_id]:
                self._finish(key, "error")
            queue.put(output)
            return
        # The output that vLLM makes up for an aborted pooling request looks like a real one.
        if not self._is_aborting:
            self.note_output(queue.request_id, output)
        (hold if output.finished else queue.put)(output)

    def _note_abort(self, original: Any, *args: Any, **kwargs: Any) -> list[str]:
        was_aborting, self._is_aborting = self._is_aborting, True
        try:
            aborted: list[str] = original(*args, **kwargs)
        finally:
            self._is_aborting = was_aborting
        ids = set(aborted)
        names = {key[0] for key, one in self.unfinished.items() if one.request_id in ids}
        # Samples that finished before their siblings were aborted are never reported.
        for key in [key for key in self.unfinished if key[0] in names]:
            if self.unfinished[key].request_id not in self._processor.request_states:
                self.unfinished.pop(key).report("abort")
        return aborted

    def _finish(self, key: Key, reason: str) -> None:
        one = self.unfinished.pop(key)
        text = one.text if one.has_text else None
        one.report(reason, output_ids=np.array(one.token_ids, np.int32), output=text)
