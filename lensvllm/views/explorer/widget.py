"""``trace.explore()`` and ``trace.widgets``: linked panels in a notebook.

The kernel draws each panel as a little markup, and the browser only reports clicks. So what is sent
does not grow with the trace, and the same markup makes a picture for a page without a kernel.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from lensvllm.analysis.accessor import Accessor
from lensvllm.analysis.rows.select import select
from lensvllm.errors import LensError, UsageError, did_you_mean
from lensvllm.plan.arguments import is_several, items, short
from lensvllm.plan.sites import MOST_NAMES
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_recorded
from lensvllm.views.explorer import page
from lensvllm.views.explorer.actions import after
from lensvllm.views.explorer.moves import moved, opened
from lensvllm.views.explorer.options import Focus, PanelOptions, takes_options
from lensvllm.views.explorer.panels import PANELS
from lensvllm.views.explorer.panels.controls import caption, controls, sides
from lensvllm.views.explorer.panels.parts import faint
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import for_html
from lensvllm.views.summaries.render import Summarized, Summary, list_methods

AsTrace = Callable[[Snapshot], Any]


class Explorer(anywidget.AnyWidget):
    """Linked panels over a trace. ``focus`` tells where they look, and ``show`` moves them.

    >>> explorer = trace.explore()
    >>> explorer.show(layer=12, expert=7, request=3)
    >>> explorer.observe(print, "focus")
    """

    _esm = page.asset("pointer.js") + page.asset("widget.js")
    _css = page.asset("panels.css")
    _frame = traitlets.Unicode().tag(sync=True)
    _parts = traitlets.Dict().tag(sync=True)
    focus = traitlets.Instance(Focus, args=())

    def __init__(self, state: State, panels: Sequence[str], as_trace: AsTrace) -> None:
        self._state, self._panels, self._as_trace = state, tuple(panels), as_trace
        self._name = f"lens-{uuid.uuid4().hex[:8]}"
        # Wherever the widget comes alive, it hides the static copy that was shown with it.
        hide = f"<style>.{self._name} {{ display: none }}</style>"
        super().__init__(
            _frame=hide + page.frame(panels, {}), _parts=self._draw(state), focus=state.shown
        )
        self.on_msg(self._on_click)

    @takes_options(PanelOptions)
    def show(self, **changes: Any) -> None:
        """Move as a click would. It takes the options of ``trace.explore``.

        >>> explorer.show(filters={"domain": "code"}, token=(0, 5))
        """
        self._enter(moved(self._state, **changes))

    @property
    def selection(self) -> Any:
        """The rows that pass the filters, as a ``Trace``.

        >>> explorer.selection.experts.utilization()
        """
        state = self._state
        if not state.size:
            raise UsageError("No token passes the explorer's filters. Set one of them back to all.")
        return self._as_trace(select(state.snapshot, where=state.mask))

    @traitlets.validate("focus")
    def _follow(self, proposal: Any) -> Focus:
        if proposal.value != self._state.shown:
            state = moved(self._state, **vars(proposal.value))
            self._parts, self._state = self._draw(state), state
        return self._state.shown

    def _enter(self, state: State) -> None:
        self._parts, self._state = self._draw(state), state
        self.focus = state.shown

    def _draw(self, state: State) -> dict[str, str]:
        drawn = {name: PANELS[name].markup(state) for name in self._panels}
        if not any(drawn.values()):
            drawn[self._panels[0]] = "No token passes these filters. Set one of them back to all."
        return {"controls": controls(state), **drawn}

    def _on_click(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        state, answer = self._state, {}
        # An exception here would reach only Jupyter's log console, where nobody looks.
        try:
            for action in message["actions"]:
                try:
                    state = after(state, action)
                except LensError as error:
                    answer = {"error": str(error)}
            self._enter(state)
        except LensError as error:
            self.send({"error": str(error)})
        except Exception as error:
            self.send({"error": f"{type(error).__name__}: {error}. The log console has the rest."})
            raise
        else:
            self.send(answer)

    def _static_html(self) -> str:
        focus = self._state.focus
        chosen = {**focus.filters, **({} if focus.request is None else {"request": focus.request})}
        note = "".join(f"{for_html(name)} = {for_html(v)} · " for name, v in chosen.items())
        bar = caption(self._state) + " " + faint(f"{note}A still picture: run the cell to explore.")
        bar += sides(self._state)
        return page.static_html(self._panels, self._parts | {"controls": bar}, self._name)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return data | {"text/html": self._static_html()}, metadata

    def _ipython_display_(self) -> None:
        from IPython.display import display

        # Jupyter prefers a widget to any other form in one output, even when its state is gone.
        data, metadata = self._repr_mimebundle_()
        display(data | {"text/html": "<span></span>"}, metadata=metadata, raw=True)
        for output in page.still_outputs(self._panels, data["text/html"], self._name):
            display(output, raw=True)

    def __repr__(self) -> str:
        return f"<Explorer with {', '.join(self._panels)}; show it in Jupyter>"


def explore(
    snapshot: Snapshot,
    as_trace: AsTrace,
    /,
    panels: str | Sequence[str] | None = None,
    **options: Any,
) -> Explorer:
    """See ``Trace.explore``."""
    asked: list[Any] = [] if panels is None else [panels]
    if is_several(panels):
        asked = items(panels, "panels", "a panel's name or a list of them", most=MOST_NAMES)
    for name in asked:
        if not isinstance(name, str) or name not in PANELS:
            raise UsageError(_no_such_panel(name))
    if "expert" in options:
        require_recorded(snapshot, "expert_ids", "expert=")
    state = opened(snapshot, **options)
    for name in asked:
        if name == "token_features" and state.features is None:
            raise UsageError("token_features needs an SAE's features. Capture with features=.")
        if not PANELS[name].fits(state):
            require_recorded(snapshot, PANELS[name].needs, name)
    fitting = [name for name, panel in PANELS.items() if panel.fits(state)]
    return Explorer(state, list(dict.fromkeys(asked)) or fitting, as_trace)


def _no_such_panel(name: object) -> str:
    hint = did_you_mean(name, PANELS)
    return f"There is no panel {short(name)}.{hint} The panels are {', '.join(PANELS)}."


def _panel(name: str) -> Callable[..., Explorer]:
    def open_panel(self: Widgets, **options: Any) -> Explorer:
        return explore(self._snapshot, self._as_trace, name, **options)

    open_panel.__doc__ = PANELS[name].draw.__doc__
    return open_panel


class Widgets(Accessor, Summarized):
    """Each panel of the explorer on its own. They take the options of ``trace.explore``.

    >>> trace.widgets.text(layer=12, expert=7)
    """

    def __init__(self, snapshot: Snapshot, as_trace: AsTrace) -> None:
        super().__init__(snapshot)
        self._as_trace = as_trace

    heatmap = takes_options(PanelOptions)(_panel("heatmap"))
    text = takes_options(PanelOptions)(_panel("text"))
    attention = takes_options(PanelOptions)(_panel("attention"))
    detail = takes_options(PanelOptions)(_panel("detail"))
    token_features = takes_options(PanelOptions)(_panel("token_features"))
    token_routing = takes_options(PanelOptions)(_panel("token_routing"))
    logit_lens = takes_options(PanelOptions)(_panel("logit_lens"))
    token_activations = takes_options(PanelOptions)(_panel("token_activations"))

    # Hidden from type checkers, which would otherwise accept any name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> None:
            raise AttributeError(_no_such_panel(name))

    def _summarize(self) -> Summary:
        return list_methods("trace.widgets", Widgets)
