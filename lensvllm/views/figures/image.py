"""A value for each token, laid over the image that the tokens came from."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.rows.images import StoredImage, cell_centres, tile_positions
from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import choice, short
from lensvllm.plan.images import open_thumbnail, thumbnail_of
from lensvllm.plan.media import Tile
from lensvllm.store.snapshot import Snapshot
from lensvllm.views import svg
from lensvllm.views.arguments import require_rows
from lensvllm.views.figures import canvas
from lensvllm.views.markup import cell_word, for_plotly, token_name
from lensvllm.views.theme import Theme, resolve_theme

_WIDTH, _HEIGHT, _OPACITY = 680, 560, 0.6
_LETTER = 5.6


def image(
    snapshot: Snapshot,
    values: xr.DataArray,
    request: int | None = None,
    image: int = 0,
    *,
    tiles: str = "fine",
    theme: str | None = None,
) -> go.Figure:
    """A value for each token over its place in an image: a number, an expert or a word.

    ``values`` runs over the trace's ``token`` or one request's ``position``. Fractions get a colour
    scale; integers and texts are written out, and token ids as their text. A model may read an
    image both in ``"fine"`` tiles and ``"whole"``.

    >>> pictured.plot.image(pictured.dataset.lens_token_ids.sel(layer=2, candidate=0))
    """
    require_rows(snapshot)
    arguments.require_tokens(snapshot, "plot.image")
    colours, tiles = resolve_theme(theme), choice(tiles, "tiles", ("fine", "whole"))
    if not isinstance(values, xr.DataArray):
        raise WrongTypeError(
            f"values={short(values)} must be a DataArray over token or position, such as "
            "trace.dataset.expert_ids.sel(moe_layer=3, slot=0)."
        )
    if request is None and values.dims == ("position",) and "request" in values.coords:
        request = int(values["request"].values.flat[0])
    stored = StoredImage.of(snapshot, request, image)
    shown, by_position = _tiles(stored, tiles), _by_position(snapshot, values, stored.request)
    by_position = by_position[by_position.index.isin(np.concatenate([p.ravel() for _, p in shown]))]
    if by_position.isna().all():
        raise UsageError(
            f"values lacks the rows of image {stored.number} of request {stored.request}. "
            "Capture with tokens='all' or 'prompt', and select those rows too."
        )
    width, height = stored.medium["size"]
    zoom = min(_WIDTH / width, _HEIGHT / height)
    width, height = max(round(width * zoom), 40), max(round(height * zoom), 40)
    name = str(values.name or "value")
    subtitle = f"{canvas.short_model(snapshot)} · request {stored.request}, image {stored.number}"
    subtitle += "".join(f" · {for_plotly(f'{n} {c.item()}', 30)}" for n, c in _chosen(values))
    figure = canvas.new_figure(colours, f"{for_plotly(name, 60)} over the image", subtitle, height)
    is_number = by_position.dtype.kind == "f"
    if name.endswith(("token_id", "token_ids")) and by_position.dtype.kind in "iu":
        by_position = pd.Series(snapshot.vocabulary.texts(by_position.values), by_position.index)
    z, scale = _numbers(by_position, colours, height) if is_number else _names(by_position, colours)
    for place, (tile, positions) in enumerate(shown):
        (xs, ys), known = cell_centres(tile), positions.ravel()
        cells = by_position.astype(object).reindex(known).to_numpy().reshape(positions.shape)
        settings = scale | {"showscale": is_number and not place}
        room = (tile["box"][2] - tile["box"][0]) * width / len(xs)
        if not is_number and (letters := int(room / _LETTER)) >= 2:
            words = [[_word(cell, letters) for cell in line] for line in cells]
            font = {"size": 9, "color": "#111"}
            settings |= {"text": words, "texttemplate": "%{text}", "textfont": font}
        figure.add_heatmap(
            x=xs,
            y=ys,
            z=z.reindex(known).to_numpy(np.float32).reshape(positions.shape),
            hovertext=np.vectorize(_hover)(positions, cells).tolist(),
            hoverinfo="text",
            hoverongaps=False,
            opacity=_OPACITY,
            **settings,
        )
    box = {"xref": "x", "yref": "y", "x": 0, "y": 0, "sizex": 1, "sizey": 1, "sizing": "stretch"}
    # In grey, so that every colour is data.
    figure.add_layout_image(
        source=thumbnail_of(open_thumbnail(stored.thumbnail).convert("L")), layer="below", **box
    )
    bare = {"showgrid": False, "showticklabels": False, "showline": False}
    right = max(140 if is_number else 24, 620 - width)
    return figure.update_layout(
        width=width + 14 + right,
        height=height + 84 + 14,
        margin={"l": 14, "r": right, "b": 14},
        title_y=1 - 28 / (height + 98),
        xaxis=bare | {"range": [0, 1]},
        yaxis=bare | {"range": [1, 0]},
    )


def _tiles(stored: StoredImage, kind: str) -> list[tuple[Tile, np.ndarray]]:
    if not (tiles := tile_positions(stored.medium)):
        raise UnsupportedError(
            "It is not known where this model's rows lie in an image, so they cannot be drawn "
            "over it. The manual's page on images lists the models for which it is."
        )
    areas = np.array([(r - x) * (b - y) for x, y, r, b in (tile["box"] for tile, _ in tiles)])
    is_wanted = areas < 1.5 * areas.min() if kind == "fine" else areas > areas.max() / 1.5
    return [tile for tile, wanted in zip(tiles, is_wanted, strict=True) if wanted]


def _by_position(snapshot: Snapshot, values: xr.DataArray, request: int) -> pd.Series:
    if values.dims not in (("token",), ("position",)) or "position" not in values.coords:
        raise UsageError(
            f"values has the dimensions {values.dims}, and needs just token or position, with its "
            "coordinates. Choose along the others, as with .sel(layer=12)."
        )
    if values.dims == ("token",) and "request" not in values.coords:
        raise UsageError(
            "values has lost its coordinate request. Take it from trace.dataset again."
        )
    if "request" in values.coords:
        is_own = np.broadcast_to(values["request"].values == request, values.shape)
        values = values[np.flatnonzero(is_own)]
    positions = values["position"].values
    if "token_id" in values.coords:
        ids = snapshot.token_ids(request)
        if positions.max(initial=0) >= len(ids) or (ids[positions] != values["token_id"]).any():
            raise UsageError(
                "values is of other tokens than this trace's. Plot it on its own trace."
            )
    return pd.Series(values.values, positions)


def _chosen(values: xr.DataArray) -> list[tuple[Any, xr.DataArray]]:
    return [(name, one) for name, one in values.coords.items() if not one.ndim][:3]


def _numbers(values: pd.Series, theme: Theme, height: int) -> tuple[pd.Series, dict[str, Any]]:
    values = values.where(np.isfinite(values))
    if (values < 0).any() and (values > 0).any():
        return values, canvas.around_zero(values.to_numpy(), theme, "", height)
    low, high = float(values.min()), float(values.max())
    return values, canvas.colour_scale(low, high, theme.sequential, "", height)


def _names(values: pd.Series, theme: Theme) -> tuple[pd.Series, dict[str, Any]]:
    """The commonest values get colours of their own, and the rest share one."""
    common = values.value_counts().index[: len(theme.ids) - 1]
    palette = [*(colour for colour in theme.ids if colour != "#dddddd"), "#dddddd"]
    stops = [((n + side) / len(palette), c) for n, c in enumerate(palette) for side in (0, 1)]
    codes = pd.Series(common.get_indexer(pd.Index(values)) % len(palette), values.index)
    scale = {"zmin": -0.5, "zmax": len(palette) - 0.5, "colorscale": stops, "xgap": 1, "ygap": 1}
    return codes.where(values.notna()), scale


def _word(value: Any, letters: int) -> str:
    return "" if pd.isna(value) else for_plotly(cell_word(str(value), letters))


def _hover(position: int, value: Any) -> str:
    text = svg.number(value) if isinstance(value, float) else token_name(str(value))
    return f"<b>{for_plotly(text, 60)}</b><br>position {position}"
