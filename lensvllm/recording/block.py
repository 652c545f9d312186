"""What every block shares: workers at work, requests watched, and interventions aimed."""

from __future__ import annotations

import secrets
import time
from contextlib import ExitStack
from typing import Any

from lensvllm.engine.client.block_handle import Spools
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.ledger_adapter import Watch
from lensvllm.engine.client.pipeline import stage_plans
from lensvllm.engine.client.vocabulary import engine_vocabulary
from lensvllm.engine.discovery.facts import ModelFacts
from lensvllm.errors import LensError
from lensvllm.interventions.plan import InterventionPlan
from lensvllm.plan.recording import Recording
from lensvllm.store.request import Request

SYNC_SECONDS = 1.0
"""How often a busy engine is asked to settle its spool, which stalls it for a moment."""


class Run:
    def __init__(
        self,
        client: Client,
        facts: ModelFacts,
        treatment: InterventionPlan,
        recording: Recording | None,
        changes: ExitStack,
        files: ExitStack,
        **options: Any,
    ) -> None:
        """``changes`` stops the workers and ``files`` frees them. ``options`` go to their start."""
        mark = secrets.token_hex(8)
        self.client, self.facts, self.treatment = client, facts, treatment
        self.watch = Watch(client, mark, engine_vocabulary(client.engine))
        self.watch.aim = treatment.target if treatment else None
        self.failure: LensError | None = None
        self._synced = time.monotonic()
        plans = stage_plans(facts, recording, treatment.edits)
        options = {"tokens": recording and recording.layout.tokens, **options}
        self.spools = Spools(
            client, plans, changes, files, mark=mark, hooks=treatment.hooks, **options
        )

    @property
    def is_due(self) -> bool:
        return not self.watch.unfinished or time.monotonic() - self._synced > SYNC_SECONDS

    def settle(self, failure: LensError | None = None) -> list[tuple[str, Request]]:
        """Hear from the workers, unless there is a ``failure``, and take the finished requests."""
        self.failure = failure or self.spools.sync()
        self.treatment.saved.receive(self.spools.take("saved"))
        self._synced = time.monotonic()
        if self.failure:
            self.watch.abandon()
        first, finished = self.watch.next_request, self.watch.take_finished()
        if self.failure and self.treatment:
            # Their rows may all be there, and their later tokens still have gone unchanged.
            return []
        for number, (request_id, request) in enumerate(finished if self.treatment else (), first):
            self.treatment.note_finished(request_id, number, request)
        return finished

    def warnings(self, unfinished: int) -> list[str]:
        notes = self.treatment.warnings()
        if self.watch.renumbered and self.treatment.tells_requests_apart:
            notes.append(
                f"{self.watch.renumbered} requests moved to a smaller number after they were "
                "submitted, as earlier ones were aborted. Interventions went by the old numbers; "
                "trace.requests.interventions says what each request got."
            )
        if self.watch.errored:
            notes.append(f"vLLM ended {self.watch.errored} requests in error; none is stored.")
        if unfinished:
            notes.append(
                f"The block ended with {unfinished} unfinished requests, which were aborted. Call "
                "llm.wait_for_completion() inside it to keep them."
            )
        return notes
