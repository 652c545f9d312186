"""Writing a snapshot, whole or selected, to a store of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, warn
from lensvllm.plan.layout import Layout
from lensvllm.progress import bytes_bar
from lensvllm.store import schema
from lensvllm.store.header import Header, read_vectors
from lensvllm.store.location import Location
from lensvllm.store.replacing import clear
from lensvllm.store.saved import SavedWriter, selected_saved
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.write_access import check_mode
from lensvllm.store.writer import Writer

_COLUMN_STEP = 1 << 17


def copy_snapshot(
    snapshot: Snapshot,
    target: Location,
    mode: str,
    progress: bool,
    layout: Layout | None = None,
    computed: Iterable[Mapping[str, np.ndarray]] = (),
) -> None:
    """With another ``layout``, ``computed`` has the rows of the sites that the snapshot lacks."""
    check_mode(mode)
    if mode == "a":
        raise UsageError("A copy cannot append. Use mode='w-' for a new store or 'w' to replace.")
    for source in snapshot.stored.locations:
        if f"{target}/".startswith(f"{source}/"):
            raise UsageError(f"This trace is read from {source}. Save it somewhere outside that.")
    layout = layout or snapshot.layout
    is_projected = any(site.is_projected for site in layout.custom)
    fixed = snapshot.vocabulary, snapshot.rules, snapshot.directions if is_projected else None
    vectors, columns = read_vectors(snapshot.stored), snapshot.stored.columns
    header = Header(layout, snapshot.attributes, *fixed, vectors, columns)
    with closing(Writer(target, header, mode)) as writer:
        try:
            _write_sites(snapshot, layout, computed, writer, progress)
            _copy_columns(snapshot, writer)
            _copy_token_ids(snapshot, writer)
            SavedWriter(writer).append(selected_saved(snapshot))
            writer.seal()
            copy_labels(snapshot, writer, snapshot.requests.index, snapshot.row_numbers)
            writer.commit(complete=snapshot.attributes["complete"])
        except BaseException:
            if writer.location == target and writer.committed().manifest.is_empty:
                # A failed copy leaves nothing, so that it can be tried again.
                with suppress(OSError):
                    clear(writer.location)
            raise


def warn_of_whole_texts(snapshot: Snapshot) -> None:
    rows = snapshot.requests["rows"]
    if left := (snapshot.all_requests["rows"][rows.index] - rows).sum():
        warn(
            f"The copy holds its requests' whole prompts and outputs, with {left:,} tokens that "
            "this selection leaves out. Mind that before you share it. Pass context=True to say "
            "that you know."
        )


def _write_sites(
    snapshot: Snapshot,
    layout: Layout,
    computed: Iterable[Mapping[str, np.ndarray]],
    writer: Writer,
    progress: bool,
) -> None:
    total = snapshot.rows.sizes["token"] * layout.bytes_per_token
    with bytes_bar(total, "Saving the trace", progress) as bar:
        for values in chain(computed, _stored_sites(snapshot, layout)):
            writer.require_space(size := sum(one.nbytes for one in values.values()))
            writer.append(values)
            bar.update(size)


def _stored_sites(snapshot: Snapshot, layout: Layout) -> Iterator[dict[str, np.ndarray]]:
    for name in (name for name in layout.sites if name in snapshot.layout.sites):
        rows = snapshot.rows.variables[name]
        step = schema.rows_within(schema.SHARD_BYTES, max(layout.site_bytes(name), 256))
        yield from ({name: rows[at : at + step].values} for at in range(0, len(rows), step))


def _copy_columns(snapshot: Snapshot, writer: Writer) -> None:
    """Every column, whether or not this release knows it. Steps and workers are copied whole."""
    requests = snapshot.all_requests.index.get_indexer(snapshot.requests.index)
    selected = {"token": snapshot.row_numbers, "request": requests}
    for path, document in snapshot.stored.columns.items():
        if path == "requests/rows":
            writer.append({path: snapshot.requests["rows"].to_numpy()})
            continue
        rows = selected.get(document["dimension_names"][0])
        for start in range(0, document["shape"][0] if rows is None else len(rows), _COLUMN_STEP):
            part = slice(start, start + _COLUMN_STEP)
            values = snapshot.stored.read(path, (part if rows is None else rows[part],))
            writer.require_space(values.nbytes)
            writer.append({path: values})


def _copy_token_ids(snapshot: Snapshot, writer: Writer) -> None:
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


def copy_labels(snapshot: Snapshot, writer: Writer, numbers: Any, rows: np.ndarray | None) -> None:
    """The labels of these requests and stored rows. ``None`` is all rows; a row of -1 has none."""
    places = {"request": snapshot.all_requests.index.get_indexer(numbers), "token": rows}
    labels = dict(snapshot.labels)
    for name, label in labels.items():
        if (at := places[label.over]) is not None:
            labels[name] = replace(label, codes=np.append(label.codes, np.int32(-1))[at])
    if labels:
        writer.commit_labels(labels)
