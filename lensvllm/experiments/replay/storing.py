"""Storing what a replay computed under the original's request numbers, split and labels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.experiments.replay.on_vllm import Backend, Replayed, Values
from lensvllm.experiments.replay.plan import ReplayPlan
from lensvllm.progress import count_bar
from lensvllm.store.copy import copy_labels
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.source import Source
from lensvllm.store.writer import Writer


def store_replay(
    plan: ReplayPlan, backend: Backend, target: Location, mode: str, progress: bool
) -> Source:
    """After an error, the store keeps the whole requests so far."""
    header, total = _header(plan, backend.header), len(plan.snapshot.requests)
    numbers, rows = [], []
    with (
        closing(Writer(target, header, mode)) as writer,
        closing(count_bar("Replaying", total, "request", progress)) as bar,
    ):
        try:
            for replayed in backend.run():
                kept = slice(-1, None) if header.layout.pooled else slice(None)
                _append(writer, plan, header, replayed, kept)
                numbers.append(replayed.original.number)
                rows.append(replayed.original.stored[kept])
                bar.update()
        finally:
            writer.commit()
            if numbers:
                copy_labels(plan.snapshot, writer, numbers, np.concatenate(rows))
        writer.commit(complete=True)
    return Source.open(target)


def _header(plan: ReplayPlan, plain: Header) -> Header:
    snapshot, layout = plan.snapshot, replace(plain.layout, tokens=plan.tokens)
    provenance = {**plain.provenance, "replay_of": snapshot.attributes["trace_id"]}
    if not plan.is_reduced:
        return replace(plain, layout=layout, provenance=provenance)
    original, directions = snapshot.layout.without_features(), snapshot.directions
    for site, source in plan.sources.items():
        dims, shape = layout.site(source).dims, layout.shape(source)
        if directions is not None and original.site(site).is_projected:
            width = np.prod(shape[len(dims) - len(layout.site(source).vector_dims) :])
            fits = width + original.site(site).has_bias == directions.shape[-1]
        else:
            fits = shape == original.shape(site)
        if not fits:
            raise UsageError(
                f"Cannot replay {site}: in this model, {source} has another shape, {shape}. Name "
                "plain sites=."
            )
    provenance.pop("attention", None)
    layout = replace(original, tokens=plan.tokens)
    return replace(plain, layout=layout, provenance=provenance, directions=directions)


def _append(
    writer: Writer, plan: ReplayPlan, header: Header, replayed: Replayed, kept: slice
) -> None:
    original = replayed.original
    for values in _reduced(plan, header, replayed) if plan.is_reduced else replayed.pieces:
        writer.require_space(sum(one.nbytes for one in values.values()))
        writer.append(values)
    positions, steps = original.positions[kept], replayed.steps[kept]
    columns = original.request.columns(original.number, positions, steps, header.vocabulary)
    writer.append(columns | replayed.tables)
    writer.seal()


def _reduced(plan: ReplayPlan, header: Header, replayed: Replayed) -> Iterator[Values]:
    """Projections and means, as the original has them."""
    layout, count = header.layout, len(replayed.original.positions)
    sums: Values = {}
    for piece in replayed.pieces if count else ():
        values = {site: piece[source] for site, source in plan.sources.items()}
        for site, rows in values.items():
            if header.directions is not None and layout.site(site).is_projected:
                width = header.directions.shape[-1] - layout.site(site).has_bias
                weights, bias = np.split(header.directions.swapaxes(1, 2), [width], 1)
                along = rows.reshape(len(rows), -1, 1, width) @ weights + bias.sum(1, keepdims=True)
                values[site] = along.reshape(len(rows), *layout.shape(site))
        if not layout.pooled:
            yield values
            continue
        sums = {site: sums.get(site, 0) + rows.sum(0, np.float64) for site, rows in values.items()}
    if sums:
        yield {site: total[None] / count for site, total in sums.items()}
