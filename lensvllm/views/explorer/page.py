"""Panels put together: live, or as static HTML for a page without a kernel."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from lensvllm.views.explorer.panels import PANELS
from lensvllm.views.markup import NO_MATH
from lensvllm.views.svg import data_url, element

# Quotes in users' text are escaped, so these match our own markup alone.
_ACTIVE = re.compile(
    r' data-(?:set|tip|grid|position|page)="[^"]*"|<button\b.*?</button>|<details.*?</details>'
)
_HINT = re.compile(r'(<span class="lens-faint">[^<]*) · click a (?:cell|token)(?=</span>)')
_CHART = re.compile(r'<svg class="lens-chart".*?viewBox="0 0 (\d+).*?aria-label="([^"]*)".*?</svg>')
_VOID = re.compile("<((?:br|img)\\b[^>]*)>")
_COLUMNS, _WIDTH, _PAIR = ("main", "side"), 1000, 'class="lens-pair"'


@cache
def asset(name: str, package: str = "lensvllm.views.explorer") -> str:
    return (files(package) / "static" / name).read_text("utf-8")


def frame(panels: Sequence[str], parts: Mapping[str, str], kind: str = "") -> str:
    """The bar and the panels in their columns, each filled from ``parts`` if it is there."""

    def slot(name: str, class_: str) -> str:
        return element("div", parts.get(name, ""), class_=class_, data_panel=name)

    columns = {
        column: "".join(
            slot(name, "lens-panel") for name in panels if PANELS[name].column == column
        )
        for column in _COLUMNS
    }
    body = "".join(element("div", c, class_=f"lens-{name}") for name, c in columns.items() if c)
    return element(
        "div",
        slot("controls", "lens-bar")
        + element("div", class_="lens-notice", role="status")
        + element("div", body, class_="lens-body"),
        class_=f"lens {NO_MATH} {kind}".strip(),
    )


def static_html(panels: Sequence[str], parts: Mapping[str, str], kind: str = "") -> str:
    """The same picture with nothing to click."""
    markup = _ACTIVE.sub("", frame(panels, parts, kind))
    markup = _HINT.sub(r"\1", markup)
    return f"<style>{asset('panels.css')}</style>{_CHART.sub(_as_image, markup)}"


def still_outputs(panels: Sequence[str], html: str, kind: str) -> list[dict[str, str]]:
    """Two outputs of ``static_html``, of which a viewer shows the one that it can.

    A sanitized export prints style sheets and images as text, but keeps an SVG output. It also
    keeps classes and drops style attributes, so one of its own classes hides the HTML there.
    JupyterLab, for its part, shows no SVG output of a notebook that it does not trust.
    """
    cell = ".jp-OutputArea-child"
    hide = f"<style>{cell}:has(.{kind}) + {cell}, .{kind}-svg {{ display: none }}</style>"
    wrapped = element("div", hide + html, class_="jp-CellResizeHandle", style="display:block")
    columns = ([PANELS[n].height for n in panels if PANELS[n].column == c] for c in _COLUMNS)
    heights = [sum(column) for column in columns]
    size = {"width": _WIDTH, "height": 60 + (sum if _PAIR in html else max)(heights)}
    xml = _VOID.sub(r"<\1/>", html).replace("&nbsp;", "\xa0").replace("&ensp;", "\u2002")
    page = element("div", xml, xmlns="http://www.w3.org/1999/xhtml", style="background:white")
    picture = element(
        "svg",
        element("foreignObject", page, **size),
        class_=f"{kind}-svg",
        xmlns="http://www.w3.org/2000/svg",
        **size,
    )
    return [{"text/html": wrapped}, {"image/svg+xml": picture, "text/plain": ""}]


def _as_image(found: re.Match[str]) -> str:
    # Viewers that distrust a notebook drop <svg> but keep <img>. This grey suits either theme.
    drawn = found[0].replace("<svg", '<svg color="#757c8a"', 1).replace(' opacity="0.68"', "")
    source = data_url("image/svg+xml", drawn.encode())
    return f'<img class="lens-chart" width="{found[1]}" alt="{found[2]}" src="{source}">'
