"""Ranked lists of an SAE's features: those of the rows that pass the filters, and of one token."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lensvllm.views import svg
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.panels.parts import chip_row, faint, panel_heading, sets, tint
from lensvllm.views.explorer.panels.token import token_heading
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import count, for_html, percent, token_name
from lensvllm.views.svg import element

_LISTED, _MARKING, _OF_A_TOKEN = 16, 4, 12


def ranked_features(state: State, coloring: FeatureColoring) -> str:
    """In the place of a heatmap."""
    focus, fit = state.focus, coloring.features.fit
    shares = coloring.counts(focus.filters, focus.request)[0] / state.size
    if len(groups := state.shares_by_value(coloring)) > 1:
        note = f"that mark each {for_html(focus.by, 24)}, with their lead in points"
        ranked = np.sort([own[0] for *_, own in groups], 0)
        lines = []
        for name, hue, own in groups:
            leads = (own[0] == ranked[-1]) * (ranked[-1] - ranked[-2])
            title = element("span", for_html(name, 14), style=f"color:{hue};min-width:84px")
            figures = {n: f"+{100 * leads[n]:.0f}" for n in _largest(leads, _MARKING)}
            lines.append(chip_row(title, *_chips(state, coloring, figures)))
    else:
        note, ranking = "that vary most between passages", coloring.spread
        if state.size < state.passages.size:
            note = "that these tokens have more often than all do"
            ranking = shares - coloring.counts({}, None)[0] / state.passages.size
        note += ", with their density"
        figures = {n: percent(shares[n]) for n in _largest(ranking, _LISTED)}
        lines = [chip_row(*_chips(state, coloring, figures))]
    alive = f"{np.count_nonzero(shares):,} of {count(coloring.width, 'feature')} are active here."
    notes = [f"{alive} Each is named by a typical token.", fit.misfit(), fit.overflow()]
    return (
        panel_heading(f"Features of {for_html(coloring.features.about.name, 24)}", note)
        + "".join(lines)
        + "".join(faint(for_html(note), "p") for note in notes if note)
    )


def token_features(state: State) -> str:
    """The chosen token's strongest features. A click chooses one."""
    coloring, row = state.features, state.row
    if coloring is None or row is None:
        return ""
    token, about = coloring.token(row), coloring.features.about
    assert token.columns is not None
    pairs = zip(token.columns[0, 0].tolist(), token.values[0, 0], strict=True)
    figures = {n: svg.number(value) for n, value in list(pairs)[:_OF_A_TOKEN] if n >= 0}
    active, error = (
        state.snapshot.rows.variables[name][row].values.item() for name in about.arrays[2:]
    )
    note = f"{active:,} active" + f", the strongest {len(figures)} shown" * (active > len(figures))
    return (
        token_heading(state, row, "Features of")
        + chip_row(*_chips(state, coloring, figures))
        + faint(f"{note}; reconstruction error {error:.0%}.", "p")
    )


def _largest(values: np.ndarray, most: int) -> list[int]:
    positive = np.flatnonzero(values > 0)
    return list(positive[np.argsort(-values[positive], kind="stable")[:most]].tolist())


def _chips(state: State, coloring: FeatureColoring, figures: dict[int, str]) -> Iterable[str]:
    for feature, figure in figures.items():
        ids = state.passages.token_ids[coloring.strongest_rows(feature)]
        texts = list(dict.fromkeys(map(token_name, state.snapshot.vocabulary.texts(ids))))
        (name,) = state.snapshot.vocabulary.texts([coloring.typical_tokens[feature]])
        is_chosen = state.coloring is coloring and state.cell[1] == feature
        yield element(
            "span",
            f"{feature} {for_html(name and token_name(name), 12)} <small>{figure}</small>",
            class_="lens-word",
            style=tint(0.6 * is_chosen),
            data_set=sets(view=coloring.name, column=feature),
            data_tip=f"Feature {feature}, strongest on {' '.join(texts)[:120] or 'a first token'}",
        )
