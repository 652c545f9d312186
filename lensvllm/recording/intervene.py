"""``intervene``: change what a vLLM engine computes, and record nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import xarray as xr

from lensvllm.engine.client.connect import connect, model_facts
from lensvllm.interventions.plan import Interventions, as_list
from lensvllm.plan.urls import HasBaseUrl
from lensvllm.recording.block import Block
from lensvllm.recording.block_context import block_context
from lensvllm.recording.hook_results_sink import HookResultsInMemory


class Intervened(HasBaseUrl):
    """What ``intervene`` yields.

    >>> keep_norms = Hook(lambda rows: rows.save(norm=rows.values.norm(dim=-1)))
    >>> with intervene(llm, keep_norms) as block:
    ...     llm.generate(prompts)
    """

    def __init__(self, saved: HookResultsInMemory) -> None:
        self._saved = saved

    @property
    def saved(self) -> dict[str, xr.DataArray]:
        """What hooks saved, by name: (token, layer, ...), with ``request`` and ``position``.

        >>> block.saved["norm"].sel(layer=3)
        """
        return self._saved.results()


@block_context
def intervene(
    llm: Any, *interventions: Interventions, api_key: str | None = None
) -> Iterator[Intervened]:
    """Apply interventions, in the order given, to every request that ``llm`` runs in the block.

    Nothing that they compute is served from the prefix cache to another request. With an
    ``AsyncLLM``, use ``async with``. With a server's URL and its ``api_key``, they apply to the
    requests that are sent to the block's ``base_url``, which can choose among those in a dict.

    >>> with intervene(llm, Steer(12, direction, scale=4.0)):
    ...     llm.generate(["I think that dogs are"])
    """
    client, given = connect(llm, api_key), as_list(*interventions)
    with Block(client, model_facts(client), given, [saved := HookResultsInMemory()]) as block:
        intervened = Intervened(saved)
        intervened._base_url = block.base_url
        yield intervened
