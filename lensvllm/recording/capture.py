"""``capture``: record what a vLLM engine computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lensvllm.engine.client import Client
from lensvllm.engine.survey import survey
from lensvllm.errors import UnsupportedError
from lensvllm.plan.layers import Layers
from lensvllm.plan.sites import resolve_sites
from lensvllm.plan.tokens import check_tokens
from lensvllm.recording.planning import plan_layout
from lensvllm.recording.session import Session
from lensvllm.store.claim import check_mode
from lensvllm.store.location import Location, StoreLike
from lensvllm.trace import Trace


@contextmanager
def capture(
    llm: Any,
    store: StoreLike | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    layers: Layers = None,
    moe_layers: Layers | str = None,
    tokens: str = "all",
    mode: str = "w-",
    interventions: Iterable[Any] = (),
    progress: bool = True,
) -> Iterator[Trace]:
    """Record every request that ``llm`` runs inside the block, and yield the ``Trace``.

    The engine runs eagerly while it records, so its output can differ from compiled output by
    rounding. Afterwards it runs as it was built.

    Args:
        llm: An ordinary ``vllm.LLM`` with no unfinished requests.
        store: A path or fsspec URL. ``None`` is a temporary store, which ``trace.save`` keeps.
        sites: Names from ``embed``, ``resid_post``, ``router_logits``, ``expert_ids`` and
            ``expert_weights``; ``"router"`` stands for the last three. The default is
            ``resid_post``, plus ``router`` on an MoE model.
        layers: An int, a slice or a sequence; negatives count from the end. Default: all.
        moe_layers: The same for the routing sites, or ``"all"``. Default: the MoE layers among
            ``layers``.
        tokens: Which rows to keep: ``"all"``, ``"prompt"``, ``"generated"``, ``"sampling"``,
            ``"last_prompt"`` or ``"last"``.
        mode: ``"w-"`` refuses an existing store, ``"a"`` appends, ``"w"`` replaces a trace.
        interventions: Must be empty; this version only records.
        progress: Show a bar while a long write finishes.

    >>> with capture(llm, "run.zarr", layers=[0, -1]) as trace:  # doctest: +SKIP
    ...     llm.generate(["The capital of France is"])
    >>> trace[0].resid_post.sel(layer=0)                         # doctest: +SKIP
    """
    if list(interventions):
        raise UnsupportedError("This version of lensvllm only records. Leave interventions out.")
    with open_session(llm, store, sites, layers, moe_layers, tokens, mode, progress) as session:
        yield Trace(session.source)


@contextmanager
def open_session(
    llm: Any,
    store: StoreLike | None,
    sites: str | Iterable[str] | None,
    layers: Layers,
    moe_layers: Layers | str,
    tokens: str,
    mode: str,
    progress: bool,
) -> Iterator[Session]:
    client = Client(llm)
    names = None if sites is None else resolve_sites(sites)
    check_tokens(tokens)
    check_mode(mode)
    location = None if store is None else Location.parse(store)
    facts = survey(client)
    layout = plan_layout(facts, names, layers, moe_layers, tokens)
    with client.exclusive():
        session = Session(client, facts, layout, location or Location.temporary(), mode, progress)
        try:
            yield session
        except BaseException as error:
            session.close(error)
            raise
        session.close(None)
