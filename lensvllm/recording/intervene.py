"""``intervene``: change what a vLLM engine computes, and record nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import xarray as xr

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.discovery.facts import ModelFacts
from lensvllm.errors import LensError, warn
from lensvllm.interventions.definitions import Intervention
from lensvllm.interventions.plan import InterventionPlan, Interventions, as_list
from lensvllm.recording.block import Run
from lensvllm.recording.saved_sink import Saved


class Intervened:
    """What ``intervene`` yields."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    @property
    def saved(self) -> dict[str, xr.DataArray]:
        """What hooks saved, by name: (token, layer, ...), with ``request`` and ``position``.

        >>> block.saved["norm"].sel(layer=3)  # doctest: +SKIP
        """
        return self._saved.results()


@contextmanager
def intervene(llm: Any, *interventions: Interventions) -> Iterator[Intervened]:
    """Apply interventions, in the order given, to every request that ``llm`` runs in the block.

    Nothing that they compute is served from the prefix cache to another request.

    >>> with intervene(llm, Steer(12, direction, scale=4.0)):  # doctest: +SKIP
    ...     llm.generate(["I think that dogs are"])
    """
    client, given = Client(llm), [one for some in interventions for one in as_list(some)]
    with open_run(client, discover(client), given) as run:
        yield Intervened(run.treatment.saved)


@contextmanager
def open_run(
    client: Client, facts: ModelFacts, interventions: list[Intervention], **options: Any
) -> Iterator[Run]:
    """A block with no store. Its first failure is raised in the call that meets it."""
    treatment = InterventionPlan(client, facts, interventions)

    def raise_failure() -> None:
        if run.failure:
            raise run.failure

    def after_step(failure: LensError | None) -> None:
        if (failure or run.is_due) and not run.failure:
            run.watch.live.difference_update(name for name, _ in run.settle(failure))
        raise_failure()

    with client.exclusive(), ExitStack() as files, ExitStack() as changes:
        with deferred_interrupt():
            run = Run(client, facts, treatment, None, changes, files, **options)
            run.watch.install(changes, raise_failure, after_step)
        try:
            yield run
        finally:
            unfinished = run.watch.unfinished
            with deferred_interrupt(), files, changes:
                run.watch.abandon()
                if not run.failure:
                    run.settle()
    raise_failure()
    for note in run.warnings(unfinished):
        warn(note)
