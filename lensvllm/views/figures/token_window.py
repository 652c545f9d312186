"""The tokens of one request that a figure has room for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from lensvllm.analysis import arguments
from lensvllm.analysis.rows.text import display_texts
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.figures import canvas
from lensvllm.views.markup import count, for_plotly, token_name
from lensvllm.views.theme import Theme

DEFAULT_TOKENS = 48
MOST_TOKENS = 1024
_OF_THE_ANSWER = 3


@dataclass(frozen=True)
class TokenWindow:
    """Some rows of one request."""

    snapshot: Snapshot
    request: int
    positions: np.ndarray
    texts: list[str]
    caption: str

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        request: int | None,
        positions: slice | None,
        default: int = DEFAULT_TOKENS,
        most: int = MOST_TOKENS,
        at_answer: bool = False,
    ) -> TokenWindow:
        """Without ``positions``: the first tokens, or ``at_answer`` those where the prompt ends."""
        arguments.require_tokens(snapshot, "A figure of single tokens")
        request = request_or_first(snapshot, request)
        span = snapshot.row_span(request)
        held = snapshot.rows["position"][span].to_numpy()
        if positions is None:
            answer = held.searchsorted(snapshot.requests.at[request, "prompt_tokens"])
            stop = min(max(at_answer * (answer + _OF_THE_ANSWER), default), len(held))
            places = np.arange(max(stop - default, 0), stop)
        else:
            places = arguments.positions_in_slice(held, positions, request)
        if len(places) > most:
            raise UsageError(
                f"positions={short(positions)} keeps {len(places):,} tokens, and this figure shows "
                f"1 to {most:,}. Request {request} has positions {held[0]} to {held[-1]}."
            )
        texts = display_texts(snapshot.vocabulary, snapshot.token_ids(request), repeat=True)
        amount = count(len(held), "token")
        if len(places) < len(held):
            amount = f"{len(places)} of {amount}" + " (positions= shows others)" * (
                positions is None
            )
        own = snapshot.take(span.start + places, np.array([request]))
        return cls(
            own,
            request,
            held[places],
            [texts[position] for position in held[places]],
            f"{canvas.short_model(own)} · request {request}, {amount}",
        )

    def ordinary(self, values: np.ndarray) -> np.ndarray:
        """The columns that set a colour scale. A first token is often an attention sink."""
        return values[:, 1:] if self.positions[0] == 0 and len(self.positions) > 8 else values

    def heatmap(
        self,
        theme: Theme,
        title: str,
        note: str,
        layers: Any,
        cells: Any,
        height: float = 0,
        **settings: Any,
    ) -> go.Figure:
        """Layer by token. ``cells`` is each one's hover text."""
        height, values = height or canvas.rows_height(len(layers)), settings["z"]
        low, high = settings["zmin"], settings["zmax"]
        if self.positions[0] == 0 and ((values[:, 0] < low) | (values[:, 0] > high)).any():
            note += " · the first token is off the scale"
        figure = canvas.new_figure(theme, title, f"{self.caption} · {note}", height)
        names = [
            f"“{for_plotly(token_name(text))}” at position {position}"
            for text, position in zip(self.texts, self.positions, strict=True)
        ]
        figure.add_heatmap(
            x=np.arange(len(names)),
            y=[int(layer) for layer in layers],
            hovertext=[[f"{n}<br>{c}" for n, c in zip(names, line, strict=True)] for line in cells],
            hovertemplate="%{hovertext}<extra>Layer %{y}</extra>",
            **settings,
        )
        figure.update_yaxes(canvas.layer_axis(layers, height))
        canvas.set_token_axis(figure, self.texts, self.positions)
        return figure


def request_or_first(snapshot: Snapshot, request: int | None) -> int:
    if request is None:
        return int((snapshot.requests["rows"] > 0).idxmax())
    return arguments.request_number(snapshot, request)
