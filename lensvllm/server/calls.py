"""One call of vLLM's API through a block's URL: what its requests get, and their scores."""

from __future__ import annotations

import hmac
import math
from dataclasses import replace
from typing import Any

import numpy as np

from lensvllm.engine.api_server.requests import ApiCall
from lensvllm.engine.client.request_ledger import chat_roles
from lensvllm.engine.protocol import RequestPlan, unpack
from lensvllm.engine.server_messages import MOST_BODY_BYTES
from lensvllm.errors import EngineError, TooLargeError
from lensvllm.interventions.served import MOST_RUNS
from lensvllm.plan.conversation import Chat
from lensvllm.plan.layout import Layout
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.recording.request_options import RequestOptions
from lensvllm.server.block_plan import BlockPlan
from lensvllm.store.request import Request, require_storable
from lensvllm.units import format_bytes

MOST_SCORES = 1 << 21


class BlockCall(ApiCall):
    def __init__(
        self,
        key: str,
        plan: BlockPlan,
        options: RequestOptions,
        separator: str | None,
        vocabulary: Vocabulary,
        spool_bytes: int,
    ) -> None:
        """``separator`` is what vLLM puts between the reply's id and each prompt's place."""
        super().__init__(plan.layout is not None)
        self.key, self.mark, self.label_kinds = key, plan.mark, options.label_kinds
        self._records, self.settles = plan.layout is not None, bool(plan.targets) or options.scores
        self._goes_by_role = any(target.goes_by_role for *_, target in plan.rows)
        self.needs_chats = self._records or self._goes_by_role
        self.scores: list[dict[str, Any]] | None = [] if options.scores else None
        self._plan, self._options, self._separator = plan, options, separator
        self._vocabulary, self._most_bytes = vocabulary, spool_bytes
        self._entry_bytes = self._spool_bytes = self._score_count = 0

    def prepare(
        self, request: Request, salt: str | None, chat: Chat | None
    ) -> tuple[Request, RequestPlan, str | None]:
        require_storable(request.settings, request.sample)
        chosen, runs, factors = self._options.interventions, [], []
        if self._goes_by_role and (roles := chat_roles(self._vocabulary, chat)):
            request = roles(request)
        for number, name, target in self._plan.rows:
            factor = 1.0 if name is None or chosen is None else chosen.get(name)
            if factor is not None:
                runs += target.runs(number, 0, request)
                factors += [(number, factor)] * (factor != 1)
            if len(runs) > MOST_RUNS:
                raise TooLargeError(
                    f"In this prompt, the interventions change over {MOST_RUNS:,} runs of "
                    "positions, which is the limit. Choose fewer, or send a shorter prompt."
                )
        # Equal changes at equal positions give equal keys and values. A recording needs every row.
        changes = ascii((runs, factors, salt)).encode()
        shared = hmac.new(self.mark.encode(), changes, "sha256").hexdigest()
        targets = RequestPlan(-1, runs, factors, self._options.scores)
        return self._as_stored(request), targets, None if self._records else shared

    def reserve(self, request: Request, entry: bytes) -> int:
        size = len(request.prompt_ids) * self._plan.prompt_row_bytes
        self._spool_bytes += size
        self._entry_bytes += len(entry)
        if self._spool_bytes > self._most_bytes or self._entry_bytes > MOST_BODY_BYTES:
            raise TooLargeError(
                f"With all their samples, this call's prompts make over "
                f"{format_bytes(self._most_bytes)} of rows or {format_bytes(MOST_BODY_BYTES)} of "
                "tokens, which is all that the server takes. Send less at a time, or record less."
            )
        if (layout := self._plan.offer.layout) and self._options.scores:
            rows = layout.positions(
                len(request.prompt_ids), request.settings.get("max_tokens") or 0
            )
            self._score_count += len(rows) * sum(
                math.prod(layout.shape(s)) for s in _scored(layout)
            )
            if self._score_count > MOST_SCORES:
                raise TooLargeError(
                    f"This reply could have over {MOST_SCORES:,} scores, which is the limit. Lower "
                    "max_tokens, or read the scores from the trace."
                )
        return size

    def add_scores(self, request: Request, stages: list[dict[str, Any]]) -> None:
        layout = self._plan.offer.layout
        assert layout is not None
        assert self.scores is not None
        positions = np.array(
            layout.positions(len(request.prompt_ids), len(request.output_ids)), int
        )
        ids, kept = request.token_ids[positions], [_at(stage, positions) for stage in stages]
        scores = {
            "index": request.settings.get("api_index", 0),
            "sample": request.sample,
            "position": positions.tolist(),
            "token_id": ids.tolist(),
            "token_text": self._vocabulary.texts(ids),
            "direction": layout.coordinates["direction"],
        }
        for site in _scored(layout):
            shape = (len(positions), *layout.shape(site))
            parts = [np.empty(0), *(stage[site] for stage in kept if site in stage)]
            values = np.concatenate(parts[1:], 1) if parts[1:] else parts[0]
            if values.size != math.prod(shape) or (kept and (kept[0]["token_id"] != ids).any()):
                raise EngineError("The workers lack some of this request's scores. Report this.")
            scores[site] = values.reshape(shape).tolist()
            if dim := layout.site(site).layer_dim:
                scores[dim] = list(layout.layers_of(layout.site(site)))
        self.scores.append(scores)
        self.scores.sort(key=lambda one: (one["index"], one["sample"]))

    def _as_stored(self, request: Request) -> Request:
        options, api_id, more = self._options, request.api_id, dict[str, Any]()
        if self._separator:
            reply_id, _, place = api_id.rpartition(self._separator)
            if place.isdecimal():
                api_id, more["api_index"] = reply_id, int(place)
        if options.interventions is not None:
            more["interventions"] = options.interventions
        if options.labels:
            more["labels"] = options.labels
        return replace(request, api_id=api_id, settings=request.settings | more)


def _scored(layout: Layout) -> list[str]:
    return [site.name for site in layout.each_site() if site.is_projected]


def _at(stage: dict[str, Any], positions: np.ndarray) -> dict[str, np.ndarray]:
    """As in a trace, the last computation of a position counts. One that has none is left out."""
    rows = {name: unpack(values)[::-1] for name, values in stage.items()}
    found, last = np.unique(rows["position"], return_index=True)
    return {name: values[last[np.isin(found, positions)]] for name, values in rows.items()}
