"""The logit lens in words, for the hover text of its figure and its panel."""

from __future__ import annotations

import numpy as np
import xarray as xr

from lensvllm.views.markup import percent, shorten, token_name

MOST_CANDIDATES = 5


def hover_lines(lens: xr.Dataset) -> list[list[list[str]]]:
    """For each layer and position, lines of plain text: the candidates, and the real next token."""
    lens = lens.isel(candidate=slice(MOST_CANDIDATES)).transpose("layer", "position", ...)
    arrays = {str(name): values.values for name, values in lens.variables.items()}
    layers, positions = (range(lens.sizes[dim]) for dim in ("layer", "position"))
    return [[_lines(arrays, (layer, place)) for place in positions] for layer in layers]


def _lines(arrays: dict[str, np.ndarray], at: tuple[int, int]) -> list[str]:
    pairs = zip(arrays["lens_token_text"][at], arrays["lens_probs"][at], strict=True)
    lines = [", ".join(f"{_name(text)} {percent(prob)}" for text, prob in pairs)]
    if arrays["next_token_id"][at[1]] >= 0:
        came = [f"next came {_name(arrays['next_token_text'][at[1]])}"]
        if "lens_logprob" in arrays:
            came.append(percent(float(np.exp(arrays["lens_logprob"][at], dtype=np.float64))))
        if "lens_rank" in arrays:
            came.append(f"in place {arrays['lens_rank'][at] + 1:,}")
        lines.append(", ".join(came))
    if "lens_entropy" in arrays:
        lines.append(f"entropy {arrays['lens_entropy'][at]:.2f}")
    return lines


def _name(text: str) -> str:
    return shorten(token_name(text), 16)
