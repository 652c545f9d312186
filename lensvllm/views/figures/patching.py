"""The map of a patching sweep."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.views import svg
from lensvllm.views.captions import base_name
from lensvllm.views.figures import canvas
from lensvllm.views.figures.layer_charts import unit_map
from lensvllm.views.markup import LETTER_WIDTH, for_plotly, tail, token_name
from lensvllm.views.theme import resolve_theme

_LONGEST_MODULE = 36


def patching(
    recovered: xr.DataArray,
    patched: xr.DataArray,
    clean: float,
    corrupted: float,
    theme: str | None,
) -> go.Figure:
    colours, about, dim = resolve_theme(theme), patched.attrs, patched.dims[0]
    rows, shares = patched[dim].values.tolist(), recovered.values
    height = canvas.rows_height(len(rows), 20)
    subtitle = (
        f"{for_plotly(base_name(about['model']))} · "
        f"{for_plotly(about['metric'])}: {svg.number(clean)} clean, "
        f"{svg.number(corrupted)} corrupted"
    )
    title = f"What patching {for_plotly(about['site'], 40)} from the clean prompt recovers"
    subtitle += f" · mean over {about['pairs']:,} pairs" if about.get("pairs", 1) > 1 else ""
    if "head" in patched.dims:
        if "position" in patched.dims:
            # Of each head, the position at which it does most.
            recovered = recovered.isel(position=abs(recovered).argmax("position"))
            subtitle += " · each head at its strongest position"
        return unit_map(colours, title, subtitle, recovered, "Share of the gap", is_share=True)
    figure = canvas.new_figure(colours, title, subtitle, height)
    pairs = list(zip(*(patched[n].values for n in ("token_text", "corrupted_text")), strict=True))
    names = [
        f"position {position}, {for_plotly(token_name(own))}"
        + (f" for {for_plotly(token_name(other))}" if own != other else "")
        for position, (own, other) in zip(patched.position.values, pairs, strict=True)
    ]
    # A sweep's few strong cells are its finding, so none is trimmed as an outlier.
    reach = float(np.abs(shares).max()) or 1.0
    axis = canvas.layer_axis(rows, height, "" if dim == "site" else "Layer")
    if dim == "site":
        short = [tail(name, _LONGEST_MODULE) for name in rows]
        every, rows = axis["dtick"], [for_plotly(name, 400) for name in rows]
        axis |= {"tickvals": rows[::every], "ticktext": [*map(for_plotly, short[::every])]}
        figure.update_layout(margin_l=max(64, 20 + LETTER_WIDTH * max(map(len, short))))
    figure.add_heatmap(
        z=shares.astype(np.float32),
        x=list(range(len(names))),
        y=rows,
        text=[names] * len(rows),
        customdata=patched.values.astype(np.float32),
        zmin=-reach,
        zmid=0,
        zmax=reach,
        colorscale=colours.diverging,
        colorbar=canvas.colour_bar("Share of the gap", height, tickformat="~%"),
        hovertemplate=f"<b>{'' if dim == 'site' else 'Layer '}%{{y}}, %{{text}}</b><br>recovers "
        "%{z:.1%}; the metric is %{customdata:.4g}<extra></extra>",
    )
    texts = [own if own == other else f"{own}/{other.lstrip(' ')}" for own, other in pairs]
    canvas.set_token_axis(figure, texts, patched.position.values)
    return figure.update_layout(yaxis=axis)
