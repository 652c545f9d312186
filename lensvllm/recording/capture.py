"""``capture``: record what a vLLM engine computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from lensvllm.engine.client.connect import AnyClient, connect, model_facts
from lensvllm.engine.client.request_ledger import ORDERS, Ledger, Revise
from lensvllm.engine.client.token_ids import single_token
from lensvllm.interventions.plan import Interventions, as_list
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import choice, flag
from lensvllm.plan.layers import Layers
from lensvllm.plan.token_texts import LogitTokens
from lensvllm.recording.block import Block
from lensvllm.recording.block_context import block_context
from lensvllm.recording.hook_results_sink import HookResultsSink
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.recording.trace_sink import TraceSink
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.write_access import check_mode
from lensvllm.trace import Trace


@block_context
def capture(
    llm: Any,
    store: StoreLike | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    layers: Layers = None,
    moe_layers: Layers | str = None,
    tokens: str = "all",
    mode: str = "w-",
    interventions: Interventions = (),
    progress: bool = True,
    pool: str | None = None,
    project: Any = None,
    candidates: int = 5,
    logit_tokens: LogitTokens = None,
    layer: Layers = NOT_GIVEN,
    moe_layer: Layers | str = NOT_GIVEN,
    order: str = "submitted",
    api_key: str | None = None,
    features: Mapping[str, Any] | None = None,
) -> Iterator[Trace]:
    """Record every request that ``llm`` runs inside the block, and yield the ``Trace``.

    Unless ``compile_taps`` covers the block, the engine runs eagerly while it records, so its
    output can differ from compiled output by rounding. Afterwards it runs as it was built.

    Args:
        llm: An ordinary ``vllm.LLM`` with no unfinished requests. Or, under ``async with``, an
            ``AsyncLLM``: requests that it has already are left alone. Or a server's URL: then the
            block has the requests that are sent to ``trace.base_url``.
        store: A path or fsspec URL. ``None`` is a temporary store on disk. That lives as long as
            any trace or lazy array made from it, and ``trace.save`` keeps it.
        sites: Names that ``describe(llm)`` lists, the groups ``"router"``, ``"lens"`` and
            ``"logprobs"``, or modules' names and globs. The default is ``resid_post``, plus
            ``router`` on an MoE model.
        layers: An int, a slice or a sequence; negatives count from the end. Default: all.
        moe_layers: The same for the routing sites, or ``"all"``. Default: the MoE layers among
            ``layers``.
        tokens: Which rows to keep: ``"all"``, ``"prompt"``, ``"generated"``, ``"sampling"``,
            ``"last_prompt"`` or ``"last"``; or without position 0, ``"all_but_first"`` or
            ``"prompt_but_first"``.
        mode: ``"w-"`` refuses an existing store, ``"a"`` appends. ``"w"`` replaces a trace, never
            anything else, and only at the new one's first commit.
        interventions: Changes to make, in this order. The trace holds the values after them. A
            dict names them, so that a server's requests can choose.
        progress: Show a bar while a long write finishes.
        pool: ``"mean"`` stores one row a request, as ``<site>_mean``.
        project: Directions: one, a matrix with one a row, or a dict of them; at most 4,096. An
            xarray with a ``layer`` coordinate gives each layer its own. Only each row's length
            along them is stored, as ``<site>_projection``. Or probes or a fitted linear model,
            whose own scores are stored there.
        candidates: How many likeliest tokens ``"lens"`` and ``"logprobs"`` keep, up to 1,024.
        logit_tokens: Tokens, by id or text, whose ``logits`` are stored for every row. With
            ``"lens"``, so are their ``lens_logits``.
        order: Requests are numbered and stored as they were ``"submitted"``, or as they
            ``"finished"``. ``prompt_index`` gives the order submitted either way.
        api_key: A server's, if it has one.
        features: SAEs or transcoders by name: each a ``sae_lens.SAE``, a ``sparsify.Sae`` or a
            ``lensvllm.SAE``. Their active features are stored, for ``trace.features``, and
            ``resid_post`` is then recorded only if ``sites`` names it.

    >>> with capture(llm, "run.zarr", layers=[0, -1]) as trace:
    ...     llm.generate(["The capital of France is"])
    >>> trace[0].resid_post.sel(layer=0)
    """
    layers = one_spelling(layers, layer)
    moe_layers = one_spelling(moe_layers, moe_layer, "moe_layer")
    client = connect(llm, api_key)
    options = CaptureOptions(
        sites, layers, moe_layers, tokens, pool, project, candidates, logit_tokens, features
    )
    with record(client, store, options, interventions, mode, progress, order=order) as sink:
        trace = Trace(sink.source)
        trace._base_url = sink.block.base_url
        yield trace


@contextmanager
def record(
    client: AnyClient,
    store: StoreLike | None,
    options: CaptureOptions,
    interventions: Interventions,
    mode: str,
    progress: bool,
    revise: Revise | None = None,
    order: str = "submitted",
    resumes: bool = False,
) -> Iterator[TraceSink]:
    """A block that writes a trace.

    One that ``resumes`` runs again the requests that a stopped run lacks, so it keeps their places.
    """
    ledger = Ledger(choice(order, "order", ORDERS), keeps_places=resumes)
    given, progress = as_list(interventions), flag(progress, "progress")
    options = options.with_token_ids(partial(single_token, client))
    check_mode(mode)
    location = None if store is None else Location.parse(store)
    facts = model_facts(client)
    sink = TraceSink(plan_recording(facts, options), location, mode, progress)
    with Block(client, facts, given, [HookResultsSink(), sink], revise, ledger):
        yield sink
