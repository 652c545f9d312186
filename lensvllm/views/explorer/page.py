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
        for column in ("main", "side")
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


def _as_image(found: re.Match[str]) -> str:
    # Viewers that distrust a notebook drop <svg> but keep <img>. This grey suits either theme.
    drawn = found[0].replace("<svg", '<svg color="#757c8a"', 1).replace(' opacity="0.68"', "")
    source = data_url("image/svg+xml", drawn.encode())
    return f'<img class="lens-chart" width="{found[1]}" alt="{found[2]}" src="{source}">'
