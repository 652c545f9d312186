"""Colours. Blue against orange, and Okabe and Ito's palette, hold under colour blindness."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short

FONT = "Inter, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"
# All light, so that a number can be written on any of them.
_IDS = (
    *("#77aadd", "#eedd88", "#ee8866", "#99ddff", "#44bb99", "#ffaabb", "#bbcc33", "#dddddd"),
    *("#b8a9e0", "#f7b977", "#cceeff", "#cc99bb", "#bbe4c8", "#c2a878", "#fff3c4", "#9fb0bd"),
)


@dataclass(frozen=True)
class Theme:
    paper: str
    ink: str
    faint: str
    grid: str
    diverging: tuple[str, ...]
    """From far below the centre to far above it. The middle one is close to the paper."""
    sequential: tuple[str, ...]
    series: tuple[str, ...]
    ids: tuple[str, ...] = _IDS
    """For experts' numbers, of which there are too many to tell apart by colour alone."""


THEMES = {
    "light": Theme(
        paper="#ffffff",
        ink="#1f2430",
        faint="#667085",
        grid="#e6e8ec",
        diverging=("#1c5a99", "#5b9bcb", "#b9d5e8", "#f6f5f2", "#fbc98e", "#e8792b", "#8f2d04"),
        sequential=("#f6f5f2", "#b9d5e8", "#5b9bcb", "#1c5a99", "#0b2545"),
        series=("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"),
    ),
    "dark": Theme(
        paper="#111111",
        ink="#e8eaee",
        faint="#9aa3b2",
        grid="#2c2f36",
        diverging=("#5fa8e0", "#3675ab", "#25455f", "#202226", "#7a431c", "#e07b28", "#ffd9a0"),
        sequential=("#202226", "#25496b", "#3f8ac4", "#8fcdf7", "#eef8ff"),
        series=("#56b4e9", "#f08a3c", "#2fc79b", "#e39cc4", "#f0e442", "#8f9dff", "#bbbbbb"),
    ),
}

# The explorer's colours, which are the same under either theme.
WARM, COOL, GREEN = (232, 112, 26), (43, 131, 198), (0, 158, 115)
HUES = (*THEMES["light"].series[:-1], "#888888")
MOST_COLOURS = len(HUES)
"""How many groups a figure or the explorer can tell apart."""
OPACITY = 0.62
# Colour over whatever lies behind, so that one picture suits a light page and a dark one.
SIGNED = [(0.0, (*COOL, 255)), (0.5, (*COOL, 0)), (0.5001, (*WARM, 0)), (1.0, (*WARM, 255))]


def resolve_theme(name: str | None) -> Theme:
    """The named theme; for ``None``, the one that fits plotly's default template."""
    if name is None:
        import plotly.io

        default = plotly.io.templates.default
        name = "dark" if isinstance(default, str) and "dark" in default else "light"
    if not isinstance(name, str) or name not in THEMES:
        raise UsageError(f"theme={short(name)} is not known. Use 'light' or 'dark'.")
    return THEMES[name]


def chance_ceiling(shares: np.ndarray, chance: float) -> float:
    """Where a scale of shares ends. It does not stretch noise, nor yield to a few outliers."""
    known = shares[np.isfinite(shares)]
    high = math.ceil(float(np.quantile(known, 0.995)) * 100 - 1e-6) / 100 if known.size else 0
    return min(max(2 * chance, high), 1)
