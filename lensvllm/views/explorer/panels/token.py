"""One token through the layers."""

from __future__ import annotations

import numpy as np

from lensvllm.analysis.rows.text import in_context
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertLens
from lensvllm.views.explorer.panels.parts import (
    COOL,
    GREEN,
    WARM,
    Grid,
    chart,
    css,
    faint,
    head,
    sets,
    word,
)
from lensvllm.views.explorer.state import Scene
from lensvllm.views.explorer.value_colorings import NORM, scaled
from lensvllm.views.markup import count, for_html, tail
from lensvllm.views.svg import element, label

_WIDTH = 420


def routing(scene: Scene) -> str:
    """The chosen token's experts and weights in every layer. A click chooses an expert."""
    lens, row = scene.experts, scene.row
    if lens is None or row is None:
        return ""
    token = lens.token(row)
    assert token.columns is not None
    ids, weights = token.columns[:, 0], token.values[:, 0]
    grid = Grid(lens, 36, 4, _WIDTH - 40, min(max(len(lens.layers) * 9, 72), 232))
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
            "Expert (area is weight; the first choice is orange)" if lens.has_weights else "Expert"
        )
        + element("polyline", points=path, fill="none", stroke=css(WARM, 0.3))
        + element("g", dots[0], fill=css(COOL, 0.7))
        + element("g", dots[1], fill=css(WARM))
        + (grid.marker(*scene.cell) if scene.lens is lens else "")
        + grid.area()
    )
    return (
        _heading(scene, row, "Experts of")
        + chart(body, _WIDTH, grid.height + 38, "The token's experts in every layer")
        + _choices(scene, lens, ids, weights)
    )


def activations(scene: Scene) -> str:
    """The chosen token's norm in every layer, and how far each layer turns it."""
    lens, row = scene.activations, scene.row
    if lens is None or row is None:
        return ""
    norms, units = scaled(lens.token_vectors(row))
    cosines = np.append(np.nan, (units[1:] * units[:-1]).mean(-1))
    layers = np.array(lens.layers)
    actions = [sets(view=lens.name, layer=layer, column=NORM) for layer in lens.layers]
    body = _line(38, f"Norm of {lens.name}", layers, norms, actions, scene.cell[0])
    if len(layers) > 1:
        title = "Cosine with the " + (
            "layer before" if np.ptp(layers) < len(layers) else "last one recorded"
        )
        body += _line(248, title, layers, cosines, actions, scene.cell[0])
        picture = chart(body, _WIDTH, 118, "The token's norm in every layer")
    else:
        picture = faint(f"The norm of {lens.name} is {svg.number(norms[0])}.", "div")
    index = lens.layers.index(scene.layer_among(lens.layers))
    sizes = units[index] * norms[index] / np.sqrt(lens.width)
    largest = " ".join(
        element("span", f"{c} <small>{svg.number(sizes[c])}</small>", class_="lens-word")
        for c in np.argsort(-np.abs(np.nan_to_num(sizes)), kind="stable")[:4]
    )
    place = f" in layer {layers[index]}" * lens.has_layers
    if lost := int(np.isnan(norms).sum()):
        largest += faint(f" Its vector is not finite in {count(lost, 'layer')}.")
    return (
        _heading(scene, row, "Activations of", with_context=scene.experts is None)
        + picture
        + element(
            "div",
            f"{faint(f'Largest {lens.noun}s{place}')} {largest}",
            class_="lens-chips",
        )
    )


def _heading(scene: Scene, row: int, title: str, with_context: bool = True) -> str:
    request, position = scene.corpus.address(row)
    ids = scene.corpus.sequence(request)
    before, own, _ = in_context(scene.corpus.snapshot.vocabulary, ids, position, 6)
    if own != scene.corpus.snapshot.vocabulary.texts([ids[position]])[0]:
        title += " part of"
    after = f" · after “{for_html(tail(before, 24))}”" if before and with_context else ""
    return head(f"{title} {word(own)}", f"request {request}, position {position}{after}")


def _choices(scene: Scene, lens: ExpertLens, ids: np.ndarray, weights: np.ndarray) -> str:
    layer = scene.layer_among(lens.layers)
    index = lens.layers.index(layer)
    chips = [
        element(
            "span",
            f"{expert} <small>{weight:.2f}</small>" if lens.has_weights else str(expert),
            class_="lens-word",
            style=f"background-color:{css(WARM, 0.4)}"
            if (layer, expert) == scene.cell and scene.lens is lens
            else None,
            data_set=sets(view=lens.name, layer=layer, column=expert),
            data_tip=f"Expert {expert}" + (f", weight {weight:.4f}" if lens.has_weights else ""),
        )
        for expert, weight in zip(ids[index].tolist(), weights[index], strict=True)
    ]
    return element("div", " ".join([faint(f"In layer {layer}"), *chips]), class_="lens-chips")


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
