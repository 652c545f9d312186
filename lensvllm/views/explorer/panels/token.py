"""One token through the layers."""

from __future__ import annotations

import numpy as np

from lensvllm.analysis.routing.scores import masked_ranking
from lensvllm.analysis.rows.text import in_context
from lensvllm.plan.routing import UNKNOWN
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertColoring
from lensvllm.views.explorer.panels.parts import (
    CellGrid,
    chart,
    chip,
    chip_row,
    css,
    faint,
    panel_heading,
    sets,
    word,
)
from lensvllm.views.explorer.state import State
from lensvllm.views.explorer.value_colorings import NORM, scaled
from lensvllm.views.markup import count, for_html, tail
from lensvllm.views.svg import element, label
from lensvllm.views.theme import COOL, GREEN, WARM

_WIDTH = 420
_PASSED_OVER = 3


def routing(state: State) -> str:
    """The chosen token's experts and weights in every layer. A click chooses an expert."""
    coloring, row = state.experts, state.row
    if coloring is None or row is None:
        return ""
    token = coloring.token(row)
    assert token.columns is not None
    ids, weights = token.columns[:, 0], token.values[:, 0]
    grid = CellGrid(coloring, 36, 4, _WIDTH - 40, min(max(len(coloring.layers) * 9, 72), 232))
    xs, ys = grid.x(ids), grid.y(np.arange(len(ids)))
    shares = np.nan_to_num(weights / (np.fmax.reduce(weights, None) or 1))
    radii = np.maximum(np.sqrt(shares) * min(max(grid.cell[1] * 0.62, 3), 7), 0.8)
    dots = [
        "".join(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"/>'
            for line, y, sizes in zip(xs[:, slots], ys, radii[:, slots], strict=True)
            for x, radius in zip(line, sizes, strict=True)
        )
        for slots in (slice(1, None), slice(1))
    ]
    path = svg.points(xs[:, 0], ys)
    body = (
        grid.axes(
            "Expert (area is weight; the first choice is orange)"
            if coloring.has_weights
            else "Expert"
        )
        + element("polyline", points=path, fill="none", stroke=css(WARM, 0.3))
        + element("g", dots[0], fill=css(COOL, 0.7))
        + element("g", dots[1], fill=css(WARM))
        + (grid.marker(*state.cell) if state.coloring is coloring else "")
        + grid.area(**({"visits": _visits(ids, weights)} if coloring.has_weights else {}))
    )
    return (
        token_heading(state, row, "Experts of")
        + chart(body, _WIDTH, grid.height + 38, "The token's experts in every layer")
        + _choices(state, coloring, ids, weights)
        + _passed_over(state, coloring, row, ids)
    )


def _visits(ids: np.ndarray, weights: np.ndarray) -> list[dict[int, str]]:
    """For hover text: each layer's weights, by expert."""
    return [
        {expert: f"{weight:.3f}" for expert, weight in zip(own, sizes, strict=True)}
        for own, sizes in zip(ids.tolist(), weights.tolist(), strict=True)
    ]


def _passed_over(state: State, coloring: ExpertColoring, row: int, ids: np.ndarray) -> str:
    """The best of the experts that the router did not choose, beside the worst that it did."""
    snapshot, layer = state.snapshot, state.layer_among(coloring.layers)
    rule, index = snapshot.rules.get(layer), coloring.layers.index(layer)
    if "router_logits" not in snapshot.layout.sites or rule is None or rule.scoring == UNKNOWN:
        return ""
    logits = snapshot.rows["router_logits"].variable[row, index].to_numpy()
    scores = masked_ranking(rule, logits)
    order = np.argsort(-scores, kind="stable")
    others = order[~np.isin(order, ids[index]) & np.isfinite(scores[order])][:_PASSED_OVER]
    lowest = svg.number(scores[ids[index]].min())
    chips = [
        chip(
            expert,
            svg.number(scores[expert]),
            data_set=sets(view=coloring.name, layer=layer, column=expert),
            data_tip=f"The router's score for expert {expert}. The lowest chosen one has {lowest}.",
        )
        for expert in others.tolist()
    ]
    return (
        chip_row(faint(f"Not chosen (the lowest chosen scores {lowest})"), *chips) if chips else ""
    )


def activations(state: State) -> str:
    """The chosen token's norm in every layer, and how far each layer turns it."""
    coloring, row = state.activations, state.row
    if coloring is None or row is None:
        return ""
    norms, units = scaled(coloring.token_vectors(row))
    cosines = np.append(np.nan, (units[1:] * units[:-1]).mean(-1))
    layers = np.array(coloring.layers)
    actions = [sets(view=coloring.name, layer=layer, column=NORM) for layer in coloring.layers]
    body = _line(38, f"Norm of {coloring.name}", layers, norms, actions, state.cell[0])
    if len(layers) > 1:
        title = "Cosine with the " + (
            "layer before" if np.ptp(layers) < len(layers) else "last one recorded"
        )
        body += _line(248, title, layers, cosines, actions, state.cell[0])
        picture = chart(body, _WIDTH, 118, "The token's norm in every layer")
    else:
        picture = faint(f"The norm of {coloring.name} is {svg.number(norms[0])}.", "div")
    index = coloring.layers.index(state.layer_among(coloring.layers))
    sizes = units[index] * norms[index] / np.sqrt(coloring.width)
    largest = " ".join(
        chip(c, svg.number(sizes[c]))
        for c in np.argsort(-np.abs(np.nan_to_num(sizes)), kind="stable")[:4]
    )
    place = f" in layer {layers[index]}" * coloring.has_layers
    if lost := int(np.isnan(norms).sum()):
        largest += faint(f" Its vector is not finite in {count(lost, 'layer')}.")
    return (
        token_heading(state, row, "Activations of", with_context=state.experts is None)
        + picture
        + chip_row(faint(f"Largest {coloring.noun}s{place}"), largest)
    )


def token_heading(state: State, row: int, title: str, with_context: bool = True) -> str:
    request, position = state.passages.address(row)
    ids = state.passages.sequence(request)
    before, own, _ = in_context(state.snapshot.vocabulary, ids, position, 6)
    if own != state.snapshot.vocabulary.texts([ids[position]])[0]:
        title += " part of"
    after = f" · after “{for_html(tail(before, 24))}”" if before and with_context else ""
    return panel_heading(f"{title} {word(own)}", f"request {request}, position {position}{after}")


def _choices(state: State, coloring: ExpertColoring, ids: np.ndarray, weights: np.ndarray) -> str:
    layer = state.layer_among(coloring.layers)
    index = coloring.layers.index(layer)
    chips = [
        element(
            "span",
            f"{expert} <small>{weight:.2f}</small>" if coloring.has_weights else str(expert),
            class_="lens-word",
            style=f"background-color:{css(WARM, 0.4)}"
            if (layer, expert) == state.cell and state.coloring is coloring
            else None,
            data_set=sets(view=coloring.name, layer=layer, column=expert),
            data_tip=f"Expert {expert}"
            + (f", weight {weight:.4f}" if coloring.has_weights else ""),
        )
        for expert, weight in zip(ids[index].tolist(), weights[index], strict=True)
    ]
    return chip_row(faint(f"In layer {layer}"), *chips)


def _line(
    left: float, title: str, layers: np.ndarray, values: np.ndarray, actions: list[str], chosen: int
) -> str:
    width, top, bottom = 164, 22, 88
    known = values[np.isfinite(values)]
    low, high = (
        min(known.min(initial=0), 0),
        known.max(initial=1 if np.isnan(values[0]) else 0) or 1,
    )
    xs = left + width * (np.arange(len(layers)) + 0.5) / len(layers)

    def y(value: np.ndarray | float) -> np.ndarray:
        return np.asarray(bottom - (bottom - top) * (value - low) / (high - low))

    parts = [label(left - 30, 7, title, "start"), label(left + width / 2, bottom + 23, "Layer")]
    for tick in svg.round_ticks(low, high, 3):
        rule = svg.points([left, left + width], [float(y(tick))] * 2)
        parts.append(element("polyline", points=rule, stroke="currentColor", opacity="0.15"))
        parts.append(label(left - 4, float(y(tick)), svg.number(tick), "end", opacity="0.68"))
    for index in range(0, len(layers), svg.stride(len(layers), 6)):
        parts.append(label(xs[index], bottom + 10, layers[index], opacity="0.68"))
    ys = y(values)
    parts.append(
        element(
            "polyline",
            points=svg.points(xs, ys),
            fill="none",
            stroke=css(GREEN),
            stroke_width=1.5,
        )
    )
    step = width / len(layers)
    for index, (layer, value) in enumerate(zip(layers, values, strict=True)):
        if np.isfinite(value):
            radius, fill = (3.2, "currentColor") if layer == chosen else (1.7, css(GREEN))
            parts.append(element("circle", cx=xs[index], cy=ys[index], r=radius, fill=fill))
        parts.append(
            element(
                "rect",
                x=xs[index] - step / 2,
                y=top - 4,
                width=step,
                height=bottom - top + 8,
                fill_opacity=0,
                data_set=actions[index],
                data_tip=f"Layer {layer}: {svg.number(value)}",
            )
        )
    return "".join(parts)
