"""The text, with each token coloured by the chosen cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lensvllm.analysis.rows.text import display_texts
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertLens
from lensvllm.views.explorer.panels.controls import button
from lensvllm.views.explorer.panels.parts import cell_name, faint, head, sets, tint
from lensvllm.views.explorer.state import Scene
from lensvllm.views.markup import count, for_html, percent, token_name
from lensvllm.views.svg import element

_LEAD = 16
_AROUND = 3
_LONGEST_TOKEN = 64


def text(scene: Scene) -> str:
    """Passages, coloured by the chosen cell. A click chooses a token."""
    if not scene.size:
        return ""
    page, pages = scene.page, len(scene.pages)
    pager = " ".join(
        [
            faint(f"{page + 1} / {pages:,}"),
            button("◂", "Previous page", {"page": page - 1} if page else None),
            button("▸", "Next page", {"page": page + 1} if page + 1 < pages else None),
        ]
    )
    if scene.focus.request is not None:
        order = "in order"
    elif len(scene.rows) < scene.size:
        order = f"strongest first, from a sample of {count(len(scene.rows), 'token')}"
    else:
        order = "strongest first"
    name = cell_name(scene.lens, *scene.cell)
    return (
        head(f"{name} in the text", f"{order} · click a token", pager if pages > 1 else "")
        + passages(scene, scene.pages[page])
        + key(scene)
    )


def passages(scene: Scene, numbers: Sequence[int], linked: bool = True) -> str:
    body = "".join(_passage(scene, number, linked) for number in numbers)
    return element("div", body, class_="lens-passages", data_page=" ".join(map(str, numbers)))


def key(scene: Scene) -> str:
    """What the colours and the underline mean."""
    lens = scene.lens
    if not isinstance(lens, ExpertLens):
        entries = [(tint(-0.8), "below the median"), (tint(0.8), "above it")]
    elif lens.has_weights and lens.corpus.snapshot.layout.top_k > 1:
        entries = [(tint(1), "its first choice"), (tint(0.3), "chosen with less weight")]
    else:
        entries = [(tint(1), "visits the expert")]
    if scene.corpus.snapshot.rows["generated"].to_numpy().any():
        entries.append(("border-bottom:2px solid #009e73", "generated"))
    spans = (element("span", f"&nbsp;{text}&nbsp;", style=style) for style, text in entries)
    return element("div", " &ensp;".join(spans), class_="lens-key")


def _passage(scene: Scene, number: int, linked: bool) -> str:
    corpus, snapshot = scene.corpus, scene.corpus.snapshot
    request = int(corpus.owners[number])
    rows = corpus.rows_of([number])
    is_last = rows[-1] + 1 == snapshot.row_span(request).stop
    rows = rows[scene.mask[rows]]
    values, strengths = scene.lens.marks(rows, *scene.cell)
    ids, prompt_tokens = corpus.sequence(request), snapshot.requests.at[request, "prompt_tokens"]
    place_of = {position: place for place, position in enumerate(corpus.positions[rows].tolist())}
    words = []
    for position, piece in _with_context(scene, ids, list(place_of), is_last):
        shown = for_html(piece, _LONGEST_TOKEN)
        if (place := place_of.get(position)) is None:
            words.append(element("span", broken(shown, piece), class_="lens-context"))
            continue
        kinds = {
            "lens-generated": position >= prompt_tokens,
            "lens-chosen": rows[place] == scene.row,
        }
        name = token_name(piece) if piece else "part of a character"
        words.append(
            element(
                "span",
                broken(shown, piece),
                data_position=position,
                data_tip=f"{name[:_LONGEST_TOKEN]} · position {position} · "
                + _reading(scene, values[place]),
                class_=" ".join(kind for kind, holds in kinds.items() if holds) or None,
                style=tint(strengths[place]),
            )
        )
    body = element("div", "".join(words), class_="lens-words", data_request=request)
    return element("div", _heading(scene, request, values, linked) + body, class_="lens-passage")


def _with_context(
    scene: Scene, ids: np.ndarray, kept: list[int], is_last: bool
) -> Iterator[tuple[int, str]]:
    """The kept tokens among a few neighbours, with position -1 for what is left out."""
    near = np.add.outer(kept, np.arange(-_AROUND, _AROUND + 1)).ravel()
    ends = np.arange(kept[0] - _LEAD, kept[0]), np.arange(kept[-1], kept[-1] + _LEAD * is_last)
    shown = np.unique(np.concatenate([near, *ends]))
    shown = shown[(shown >= 0) & (shown < len(ids))]
    for run in np.split(shown, np.flatnonzero(np.diff(shown) > 1) + 1):
        if run[0]:
            yield -1, " … "
        yield from zip(run.tolist(), texts_of(scene, ids, run[0], run[-1] + 1), strict=True)
    if shown[-1] + 1 < len(ids):
        yield -1, " …"


def texts_of(
    scene: Scene, ids: np.ndarray, start: int, stop: int, repeat: bool = False
) -> list[str]:
    """Texts of a run of tokens, read with the neighbours that may share a character with them."""
    first = max(start - 3, 0)
    texts = display_texts(scene.corpus.snapshot.vocabulary, ids[first : stop + 3], repeat=repeat)
    return list(texts[start - first : stop - first])


def broken(markup: str, piece: str) -> str:
    return markup.replace("↵", "↵<br>") if "\n" in piece else markup


def _reading(scene: Scene, value: float) -> str:
    lens = scene.lens
    if not isinstance(lens, ExpertLens):
        if np.isnan(value):
            return "no value"
        return svg.number(value) + " RMS" * scene.is_in_rms
    if np.isnan(value):
        return "does not visit"
    if np.isinf(value):
        return "visits, with a weight that is not finite"
    return f"weight {value:.3f}" if lens.has_weights else "visits"


def _heading(scene: Scene, request: int, values: np.ndarray, linked: bool) -> str:
    snapshot = scene.corpus.snapshot
    names = [name for name, label in snapshot.labels.items() if label.over == "request"][:3]
    labels = [value for name in names if pd.notna(value := snapshot.requests.at[request, name])]
    action = {"data_set": sets(request=request), "data_tip": "Show only this one"} if linked else {}
    link = element("span", f"request {request}", **action)
    parts = [link, *(element("span", f"· {for_html(value, 24)}") for value in labels)]
    if isinstance(scene.lens, ExpertLens):
        share = f"{percent(1 - np.isnan(values).mean())} of {count(len(values), 'token')}"
        parts.append(element("span", share, class_="lens-end"))
    return faint(" ".join(parts), "div")
