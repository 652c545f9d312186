"""Checking where the explorer is asked to look, and filling in what was left open."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from lensvllm.analysis.activations.attention import NEEDED as FOR_ATTENTION
from lensvllm.analysis.arguments import number_among, require_tokens
from lensvllm.analysis.rows.search import as_pattern
from lensvllm.errors import UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.arguments import integer, plain, short
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_recorded, require_rows
from lensvllm.views.explorer.beside import Beside
from lensvllm.views.explorer.colorings import ExpertColoring
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.given_values import GivenColoring
from lensvllm.views.explorer.options import Focus, PanelOptions
from lensvllm.views.explorer.state import State
from lensvllm.views.explorer.value_colorings import Colorings, VectorColoring
from lensvllm.views.theme import MOST_COLOURS

_MOST_REMEMBERED = 100


def opened(snapshot: Snapshot, color: Any = None, beside: Any = None, **changes: Any) -> State:
    require_rows(snapshot)
    require_tokens(snapshot, "The explorer")
    colorings = Colorings.of(snapshot)
    if color is not None:
        colorings = colorings.with_first(GivenColoring(colorings.passages, color))
    if beside is not None:
        if color is not None:
            raise UsageError("color= has numbers for one trace, so leave out beside= or color=.")
        beside = Beside.of(colorings, beside)
        colorings = colorings.only(list(beside.colorings))
    start = State(colorings.passages, colorings, Focus(), beside=beside)
    return replace(moved(start, **changes), history=())


def moved(state: State, /, **changes: Any) -> State:
    """The state after a click or a call. Raises if the trace has no such place."""
    changes = _as_focus(state, changes)
    focus = replace(state.focus, **changes)
    view, layer, column = _cell(state, focus, changes)
    if not isinstance(focus.filters, Mapping):
        raise WrongTypeError(
            f"filters={short(focus.filters)} must be a dict, as {{'domain': 'code'}}."
        )
    state.passages.check_filters(focus.filters)
    if focus.search is not None:
        as_pattern(focus.search, "search")
    token = focus.token
    if changes.keys() & {"filters", "request"} and "token" not in changes:
        token = None
    # A request is read in order, so another expert leaves its page as it is.
    reorders = {"filters", "request"} | (
        {"view", "layer", "column"} if focus.request is None else set()
    )
    page = 0 if changes.keys() & reorders and "page" not in changes else focus.page
    focus = Focus(
        view=view,
        layer=layer,
        column=column,
        by=None if focus.by is None else _by(state, focus.by),
        filters=dict(focus.filters),
        request=None if focus.request is None else _request(state, focus.request),
        page=max(integer(page, "page"), 0),
        token=None if token is None else _token(state, token),
        head=None if focus.head is None else _head(state, focus.head),
        search=plain(focus.search),
    )
    new = replace(state, focus=focus, cells={**state.cells, view: (layer, column)})
    if "search" in changes and "token" not in changes and len(new.matches):
        # The first match in the request that is being read, or else in any.
        row = new.matches[new.mask[new.matches].argmax()]
        if new.mask[row] or "request" not in changes:
            new = _with_token_shown(_looking(new, token=new.passages.address(row)), {})
    elif changes.get("token") is not None and "page" not in changes:
        new = _with_token_shown(new, changes)
    if new.focus == state.focus:
        return state
    return replace(new, history=(*state.history[1 - _MOST_REMEMBERED :], state.focus))


def _looking(state: State, **changes: Any) -> State:
    return replace(state, focus=replace(state.focus, **changes))


def _with_token_shown(state: State, asked: Mapping[str, Any]) -> State:
    """On its page. Filters that hide it give way, unless they were asked for with it."""
    row, focus, passages = state.row, state.focus, state.passages
    assert row is not None
    if "filters" not in asked:
        filters = focus.filters.items()
        state = _looking(state, filters={n: v for n, v in filters if passages.mask({n: v})[row]})
    if "request" not in asked and focus.request is not None:
        state = _looking(state, request=passages.address(row)[0])
    own = int(passages.passage_of(row))
    return _looking(state, page=next((n for n, page in enumerate(state.pages) if own in page), 0))


def _cell(state: State, focus: Focus, changes: Mapping[str, Any]) -> tuple[str, int, int]:
    name = next(iter(state.colorings)) if focus.view is None else focus.view
    if not isinstance(name, str) or name not in state.colorings:
        raise UsageError(
            f"view={short(name)} is not one of this trace's: {', '.join(state.colorings)}."
        )
    if "layer" in changes and "view" not in changes:
        name = _view_with(state, focus.layer, name)
    coloring, layer, column = state.colorings[name], focus.layer, focus.column
    if name != state.focus.view:
        had_layers = state.focus.view is not None and state.coloring.has_layers
        near = layer if had_layers and layer in coloring.layers else None
        layer, column = state.cells.get(name, (near, None))
        layer, column = changes.get("layer", layer), changes.get("column", column)
    if layer is None or column is None:
        default = coloring.default_cell()
        layer = default[0] if layer is None else layer
        column = default[1] if column is None else column
    if integer(column, coloring.noun) not in coloring.columns:
        column = number_among(coloring.noun, column, range(coloring.width), "this view")
    return name, number_among("layer", layer, coloring.layers, f"the {name} view"), int(column)


def _as_focus(state: State, changes: dict[str, Any]) -> dict[str, Any]:
    changes = dict(changes)
    if "expert" in changes:
        changes |= {"view": ExpertColoring.name, "column": changes.pop("expert")}
    if "channel" in changes:
        vectors = state.activations if state.focus.view else state.colorings.first(VectorColoring)
        name = vectors.name if vectors else "resid_post"
        changes = {"view": name, "column": changes.pop("channel")} | changes
    if "feature" in changes:
        if (sae := state.features) is None:
            raise UsageError("feature= needs an SAE's features. Capture with features=.")
        if (layer := changes.get("layer")) is not None and layer not in sae.layers:
            saes = (one for one in state.colorings.values() if isinstance(one, FeatureColoring))
            sae = next((one for one in saes if layer in one.layers), sae)
        changes = {"view": sae.name, "column": changes.pop("feature")} | changes
    known = [option.name for option in fields(PanelOptions)]
    for name in changes.keys() - set(known):
        hint = did_you_mean(name, known)
        if name in state.passages.fields:
            hint = f" Did you mean filters={{{short(name)}: {short(changes[name])}}}?"
        raise UsageError(
            f"The explorer has no option {short(name)}.{hint} It takes {', '.join(known)}."
        )
    return changes


def _view_with(state: State, layer: Any, name: str) -> str:
    """The named coloring, unless only others have this layer."""
    colorings = (state.colorings[name], *state.colorings.values())
    number = None if layer is None else integer(layer, "layer")
    return next((one.name for one in colorings if one.has_layers and number in one.layers), name)


def _head(state: State, head: Any) -> int:
    snapshot = state.snapshot
    require_recorded(snapshot, FOR_ATTENTION, "head=")
    return number_among("head", head, range(snapshot.layout.sizes["head"]), "this model")


def _by(state: State, by: Any) -> str:
    if not isinstance(by, str) or by not in state.comparable:
        raise UsageError(
            f"by={short(by)} must be a label with 2 to {MOST_COLOURS} values, in a trace with "
            f"routing or features. This trace has {', '.join(state.comparable) or 'none'}."
        )
    return by


def _request(state: State, request: Any) -> int:
    return number_among("request", request, state.passages.requests.tolist())


def _token(state: State, token: Any) -> tuple[int, int]:
    if not isinstance(token, list | tuple) or len(token) != 2:
        raise WrongTypeError(
            f"token={short(token)} must be a request and a position, as in (0, 5)."
        )
    request = _request(state, token[0])
    held = state.passages.positions[state.snapshot.row_span(request)].tolist()
    return request, number_among("position", token[1], held, f"request {request}")
