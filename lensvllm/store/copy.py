"""Writing a snapshot, whole or selected, to a store of its own."""

from __future__ import annotations

from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.progress import progress_bar
from lensvllm.store import schema
from lensvllm.store.header import Header, read_vectors
from lensvllm.store.location import Location
from lensvllm.store.replacing import clear
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.writer import Writer


def copy_snapshot(snapshot: Snapshot, target: Location, mode: str, progress: bool) -> None:
    if mode == "a":
        raise UsageError("save() cannot append. Use mode='w-' for a new store or 'w' to replace.")
    for source in snapshot.stored.locations:
        if f"{target}/".startswith(f"{source}/"):
            raise UsageError(f"This trace is read from {source}. Save it somewhere outside that.")
    fixed = snapshot.vocabulary, snapshot.rules, snapshot.directions
    header = Header(snapshot.layout, snapshot.attributes, *fixed, read_vectors(snapshot.stored))
    with closing(Writer(target, header, mode)) as writer:
        try:
            _copy_rows(snapshot, writer, progress)
            _copy_tables(snapshot, writer)
            writer.seal()
            _copy_labels(snapshot, writer)
            writer.commit(complete=snapshot.attributes["complete"])
        except BaseException:
            if writer.location == target and writer.committed().manifest.is_empty:
                # A failed copy leaves nothing, so that it can be tried again.
                with suppress(OSError):
                    clear(target)
            raise


def _copy_rows(snapshot: Snapshot, writer: Writer, progress: bool) -> None:
    rows, layout = snapshot.rows, snapshot.layout
    count = rows.sizes["token"]
    with progress_bar(count * layout.bytes_per_token, "Saving the trace", progress) as bar:
        for name in (*schema.ROW_COORDINATES, *layout.sites):
            row_bytes = layout.site_bytes(name) if name in layout.sites else 0
            step = schema.rows_within(schema.SHARD_BYTES, max(row_bytes, 256))
            for start in range(0, count, step):
                values = rows[name].variable[start : start + step].values
                writer.require_space(values.nbytes)
                writer.append({name: values})
                bar.update(len(values) * row_bytes)


def _copy_tables(snapshot: Snapshot, writer: Writer) -> None:
    requests, steps = snapshot.requests.reset_index(), snapshot.steps.reset_index()
    writer.append({f"requests/{n}": requests[n].to_numpy() for n in schema.REQUEST_COLUMNS})
    writer.append({f"steps/{n}": steps[n].to_numpy() for n in schema.STEP_COLUMNS})
    workers = snapshot.workers
    writer.append({f"workers/{n}": workers[n].to_numpy() for n in schema.WORKER_COLUMNS})
    stored = snapshot.all_requests
    kept = stored.index.isin(snapshot.requests.index)
    lengths = (stored["prompt_tokens"] + stored["output_tokens"]).to_numpy()
    ends = lengths.cumsum(dtype=np.int64)
    for first in range(0, len(stored), 1024):
        part = slice(first, first + 1024)
        if kept[part].any():
            span = slice(ends[first] - lengths[first], ends[part][-1])
            ids = snapshot.stored.read("requests/token_ids", (span,))
            writer.append({"requests/token_ids": ids[np.repeat(kept[part], lengths[part])]})


def _copy_labels(snapshot: Snapshot, writer: Writer) -> None:
    places: dict[str, np.ndarray | slice] = {
        "request": snapshot.all_requests.index.isin(snapshot.requests.index),
        "token": slice(None) if snapshot.row_numbers is None else snapshot.row_numbers,
    }
    labels = {
        name: replace(label, codes=label.codes[places[label.over]])
        for name, label in snapshot.labels.items()
    }
    if labels:
        writer.commit_labels(labels)
