"""The few SVG pieces from which panels and static figures are drawn."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from lensvllm.views.markup import for_html


def element(tag: str, body: str = "", /, **attributes: object) -> str:
    """An element around markup. ``stroke_width`` is ``stroke-width``; ``None`` is left out.

    >>> element("b", "x", class_="a", data_top=1.26, title="<")
    '<b class="a" data-top="1.3" title="&lt;">x</b>'
    """
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    return f"<{tag}{pairs}>{body}</{tag}>"


def label(x: float, y: float, text: object, anchor: str = "middle", **attributes: object) -> str:
    """Plain text, centred on ``y``."""
    return element("text", for_html(text), x=x, y=y, dy=".35em", text_anchor=anchor, **attributes)


def upright(x: float, y: float, text: object, anchor: str = "middle", **attributes: object) -> str:
    """Plain text that reads upwards."""
    return label(x, y, text, anchor, transform=f"rotate(-90 {x:.1f} {y:.1f})", **attributes)


def points(xs: Sequence[float] | np.ndarray, ys: Sequence[float] | np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True) if math.isfinite(x + y))


def picture(rgba: np.ndarray, x: float, y: float, width: float, height: float) -> str:
    """A (row, column, 4) array stretched over a box: far smaller than a rectangle a cell."""
    png = io.BytesIO()
    Image.fromarray(rgba).save(png, "PNG")
    return element(
        "image",
        href=data_url("image/png", png.getvalue()),
        x=x,
        y=y,
        width=width,
        height=height,
        preserveAspectRatio="none",
        style="image-rendering:pixelated",
    )


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def paint(shares: np.ndarray, scale: Sequence[tuple[float, Sequence[float]]]) -> np.ndarray:
    """The RGBA colour of each value between 0 and 1 on a scale of stops; NaN is clear."""
    stops = [stop for stop, _ in scale]
    channels = np.array([colour for _, colour in scale], float).T
    rgba = np.stack([np.interp(np.nan_to_num(shares), stops, c) for c in channels], -1)
    rgba[np.isnan(shares)] = 0
    return rgba.round().astype(np.uint8)


def round_ticks(low: float, high: float, most: int = 6) -> np.ndarray:
    """Round numbers within a range.

    >>> round_ticks(0, 31).tolist()
    [0.0, 10.0, 20.0, 30.0]
    """
    low, high = sorted((low, high))
    if not (math.isfinite(high - low) and high > low):
        return np.array([low] if math.isfinite(low) else [])
    rough = (high - low) / max(most, 1)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1) * step + 0.0


def log_ticks(low: float, high: float) -> np.ndarray:
    """Round numbers between two powers of ten.

    >>> log_ticks(0, 1.4).tolist()
    [1.0, 2.0, 5.0, 10.0, 20.0]
    """
    if high - low < 1:
        return round_ticks(10**low, 10**high)
    decades = np.arange(math.floor(low), math.ceil(high) + 1.0)
    ticks = np.outer(10**decades, (1, 2, 5) if high - low < 3 else (1,)).ravel()
    return ticks[(ticks >= 10**low) & (ticks <= 10**high)]


def stride(count: int, most: float) -> int:
    """The smallest power of two that leaves at most ``most`` of ``count`` labels.

    >>> stride(32, 10)
    4
    """
    return 1 << max(math.ceil(math.log2(max(count, 1) / max(most, 1))), 0)


def number(value: float) -> str:
    """Three significant digits, without an exponent where people would not write one.

    >>> number(0.012345), number(12345.6)
    ('0.0123', '12,346')
    """
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}"


def _attribute(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.1f}".removesuffix(".0")
    text = str(value)
    if isinstance(value, int):
        return text
    return for_html(text, len(text) * 6 + 1)
