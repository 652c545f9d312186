"""``trace.report``: one page that needs no kernel, no network and no other file."""

from __future__ import annotations

import base64
import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from lensvllm import __version__
from lensvllm.analysis.activations import attention, logit_lens
from lensvllm.analysis.arguments import is_activation
from lensvllm.analysis.rows.groups import By
from lensvllm.errors import LensWarning, StorePermissionError, UsageError, WrongTypeError
from lensvllm.plan.arguments import short, valid_path
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_rows
from lensvllm.views.captions import model_name, row_noun
from lensvllm.views.explorer import page
from lensvllm.views.explorer.colorings import ExpertColoring, strengths
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.moves import moved, opened
from lensvllm.views.explorer.panels import PANELS, heatmap, parts, text
from lensvllm.views.explorer.passages import Passages
from lensvllm.views.explorer.state import State
from lensvllm.views.figures.accessor import Plots
from lensvllm.views.figures.groups import require_few
from lensvllm.views.figures.static_svg import to_svg
from lensvllm.views.markup import count, for_html
from lensvllm.views.report.own_text import without_other_text
from lensvllm.views.summaries.trace import routing_rules, summarize
from lensvllm.views.svg import element
from lensvllm.views.theme import COOL, MOST_COLOURS, OPACITY, WARM, resolve_theme

_MOST_PASSAGES = 36
_MOST_CARRIED = 250_000
_ACTIVATION_BYTES = 1 << 29
_ACTIVATION_ROWS = 1 << 14
_NO_SCRIPTS = (
    "<b>This page may run no script here, so its pictures are still.</b> To click on them, open it "
    "in a browser, or press Trust HTML in JupyterLab."
)
# The browser itself then refuses any request that a figure or a prompt might cause.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


def write_report(
    snapshot: Snapshot,
    path: Any,
    by: By,
    title: str | None,
    theme: str,
    interactive: bool,
    context: bool,
) -> Path:
    """See ``Trace.report``."""
    target, colours = _target(path), resolve_theme(theme)
    require_few(snapshot, by, MOST_COLOURS)
    require_rows(snapshot)
    summary, quoted = summarize(snapshot), None if context else without_other_text(snapshot)
    snapshot = quoted or snapshot
    # A request's mean belongs to no token, so there is no text to colour.
    state = None if snapshot.layout.pooled else opened(snapshot)
    views = (
        [n for n, c in state.colorings.items() if not isinstance(c, FeatureColoring)]
        if state
        else []
    )
    clickable = moved(state, view=views[0]) if state and views else None
    passages = Passages(snapshot) if state is None else state.passages
    if by is None:
        fields = sorted(passages.fields.values(), key=lambda field: field.codes.min() < 0)
        few = [field.name for field in fields if 2 <= len(field.values) <= MOST_COLOURS]
        by = next((name for name in few if name in snapshot.labels), None)
    heading = for_html(model_name(snapshot) if title is None else title)
    if quoted:
        summary = replace(summary, notes=["Only the selected tokens are quoted."])
    # A page goes to other people, to whom this machine's paths mean nothing.
    facts = replace(summary.without("store", "requests", "try"), title="", subtitle="")
    body = [
        f"<h1>{heading}</h1><p>{summary.subtitle} · made with lensvllm {__version__}</p>",
        f"<noscript><p>{_NO_SCRIPTS}</p></noscript>",
        facts.html(),
        "" if state is None else _features(state),
        "" if clickable is None else _explorer(clickable),
    ]
    for name, note, figures in _sections(passages, clickable, by, theme):
        drawn = "".join(_figure(figure, interactive) for figure in figures)
        body.append(f'<h2>{name}</h2><p>{note}</p><div class="figures">{drawn}</div>')
    palette = (
        f":root {{ color-scheme: {'dark' if theme == 'dark' else 'light'}; "
        f"--jp-layout-color0: {colours.paper}; --jp-content-font-color1: {colours.ink} }}"
    )
    document = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width"><title>{heading}</title>'
        f"<style>{palette}{page.asset('panels.css')}{page.asset('report.css', __package__)}</style>"
        + (f"<script>{get_plotlyjs()}</script>" if interactive else "")
        + f"</head><body>{''.join(body)}</body></html>\n"
    )
    _write(target, document)
    return target


def _sections(
    passages: Passages, state: State | None, by: By, theme: str
) -> Iterator[tuple[str, str, list[go.Figure]]]:
    snapshot = passages.snapshot
    layout, plot = snapshot.layout, Plots(snapshot)
    if state is not None and "expert_ids" in layout.sites:
        figures = [plot.expert_utilization(by, theme=theme)] if by else []
        figures += [plot.load(theme=theme), plot.routing_map(theme=theme)]
        if layout.top_k > 1:
            figures.append(plot.coactivation(state.cell[0], theme=theme))
        yield "Routing", for_html(routing_rules(snapshot).capitalize()), figures
    if set(logit_lens.NEEDED) <= set(layout.sites):
        note = "Each layer's stream, read through the model's own final norm and head."
        yield "Logit lens", note, [plot.logit_lens(theme=theme)]
    if set(attention.NEEDED) <= set(layout.sites):
        try:
            yield "Attention", "Computed from q and k.", [plot.attention(theme=theme)]
        except UsageError as error:
            yield "Attention", for_html(error), []
    for site in map(layout.site, layout.sites):
        if site.dims[:1] == ("layer",) and len(site.dims) == 2 and is_activation(site):
            yield "Activations", *_activations(passages, site.name, by, theme)
            break


def _activations(passages: Passages, site: str, by: By, theme: str) -> tuple[str, list[go.Figure]]:
    layout = passages.snapshot.layout
    budget = min(_ACTIVATION_BYTES // layout.site_bytes(site), _ACTIVATION_ROWS)
    rows = passages.sample(passages.mask({}), budget)
    amount = count(len(rows), row_noun(passages.snapshot))
    note = f"From {'a sample of ' * (len(rows) < passages.size)}{amount}."
    plot = _plots_of(passages, rows)
    # The figure itself says where first tokens hold the peaks.
    with warnings.catch_warnings(action="ignore", category=LensWarning):
        figures = [plot.outlier_channels(site=site, theme=theme)]
    if len(layout.layers_of(layout.site(site))) > 1:
        figures.insert(0, plot.norms(site=site, theme=theme))
        figures.append(plot.layer_similarity(site=site, theme=theme))
    try:
        # First tokens are so large that the components would describe only them.
        later = plot if layout.pooled else _plots_of(passages, rows[passages.positions[rows] > 0])
        with warnings.catch_warnings(action="ignore", category=LensWarning):
            figures.append(later.pca(by=by, normalize=True, site=site, theme=theme))
        if not layout.pooled:
            note += " The principal components leave out each request's first token."
    except UsageError as error:
        note += f" No principal components: {for_html(error)}"
    return note, figures


def _plots_of(passages: Passages, rows: np.ndarray) -> Plots:
    return Plots(
        passages.snapshot.take(rows, np.unique(passages.owners[passages.passage_of(rows)]))
    )


def _features(state: State) -> str:
    """A still picture: a page has no room for every feature of every token."""
    panels = ["heatmap", "text", "detail"]
    views = [name for name, one in state.colorings.items() if isinstance(one, FeatureColoring)]
    return "".join(
        page.static_html(panels, {name: PANELS[name].draw(shown) for name in panels})
        for shown in (moved(state, view=view) for view in views)
    )


def _explorer(state: State) -> str:
    passages, coloring = state.passages, state.coloring
    routed = isinstance(coloring, ExpertColoring)
    slots = passages.snapshot.layout.top_k if routed else len(coloring.columns)
    budget = min(_MOST_CARRIED // (len(coloring.layers) * slots), 3000)
    numbers = np.unique(passages.passage_of(passages.sample(state.mask, budget)))
    numbers = numbers[np.unique(np.linspace(0, len(numbers) - 1, _MOST_PASSAGES).astype(int))]
    sample = coloring.read(passages.rows_of(numbers))
    if sample.columns is None:
        cells = [
            [
                coloring.strengths_of(values[:, place], layer, column)
                for place, column in enumerate(coloring.columns)
            ]
            for layer, values in zip(coloring.layers, sample.values, strict=True)
        ]
        shades = np.array(cells).swapaxes(1, 2)
    else:
        shades = strengths(sample.values)
    data = {
        "layers": coloring.layers,
        "columns": coloring.columns,
        "cell": state.cell,
        "slots": slots,
        "weighted": isinstance(coloring, ExpertColoring) and coloring.has_weights,
        "strengths": _encoded((shades * 127).round(), "i1"),
        "values": parts.packed(sample.values if routed else np.zeros(1)),
        "ids": None if sample.columns is None else _encoded(sample.columns, "<u2"),
        "warm": WARM,
        "cool": COOL,
        "opacity": OPACITY,
    }
    shown = f"{len(numbers):,} of {count(len(passages.owners), 'passage')}, strongest first"
    panels = {
        "heatmap": heatmap.heatmap(state),
        "text": parts.panel_heading(f"{parts.cell_name(coloring, *state.cell)} in the text", shown)
        + text.passage_list(state, numbers.tolist(), linked=False)
        + text.key(state),
    }
    advice = "Click a cell to colour the text by it."
    advice += " Click a token to see its experts as dots on the heatmap." * routed
    return (
        f"<h2>Explore</h2><p>{advice}</p>{page.frame(list(panels), panels)}"
        + element("script", _inert(json.dumps(data)), id="lens-data", type="application/json")
        + f"<script>{page.asset('pointer.js')}{page.asset('report.js', __package__)}</script>"
    )


def _figure(figure: go.Figure, interactive: bool) -> str:
    width = figure.layout.width
    if interactive:
        call = (
            "Plotly.newPlot(document.currentScript.previousElementSibling, "
            f"{{...{_inert(figure.to_json())}, config: {{responsive: true, displaylogo: false}}}})"
        )
        body = f"<div></div><script>{call}</script><noscript>{to_svg(figure)}</noscript>"
    else:
        body = to_svg(figure)
    return element("figure", body, class_="narrow" if width else None)


def _inert(json_text: str) -> str:
    """JSON that cannot end its script element, or open a comment in it."""
    return json_text.replace("<", "\\u003c")


def _encoded(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _target(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f"path={short(path)} must be a file's path, such as 'run.html'.")
    target = Path(valid_path(path, "path")).expanduser()
    if "://" in str(path) or target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise UsageError(
            f"Cannot write a report to {short(str(path))}: it must be a local file whose name "
            "ends in .html, such as 'run.html'."
        )
    return target


def _write(target: Path, document: str) -> None:
    unfinished = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_text(document, "utf-8")
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise StorePermissionError(
            f"Cannot write the report to {target} ({error.strerror}). Choose another place."
        ) from error
