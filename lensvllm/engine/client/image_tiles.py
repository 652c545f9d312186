"""Where in its image each row lies, for the models whose order of rows is tested.

The model's own processor is given an image whose colours are its coordinates, so whatever it
crops, pads or cuts into tiles can be read off.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lensvllm.plan.media import Tile

WHOLE = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
"""They read the whole image as one grid."""
TILED = ("llava", "idefics3", "smolvlm", "gemma3", "paligemma")
"""They read each square tile as one grid."""
_MOST_ERROR = 0.02


def image_tiles(
    model_type: str, processor: Any, options: Mapping[str, Any], size: tuple[int, int], rows: int
) -> list[Tile] | None:
    """``None`` unless the image processor's grids have exactly the ``rows`` that vLLM gave it."""
    if model_type not in (*WHOLE, *TILED):
        return None
    options = {**options, **options.get("images_kwargs", {})}
    taken = {
        name: v for name, v in options.items() if name in processor.valid_kwargs.__annotations__
    }
    raw = {"do_normalize": False, "do_rescale": False, "return_tensors": "np"}
    made = processor(images=[_coordinates(*size)], **taken | raw)
    if model_type in WHOLE:
        lines, columns = (int(n) // processor.merge_size for n in made["image_grid_thw"][0][1:])
        whole = Tile(lines=lines, columns=columns, box=[0, 0, 1, 1])
        return [whole] if lines * columns == rows else None
    pixels = np.asarray(made["pixel_values"], np.float32)
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    side, boxes = math.isqrt(rows // len(pixels)), [_box(tile, size) for tile in pixels]
    if side * side * len(pixels) != rows or pixels.shape[-1] != pixels.shape[-2] or None in boxes:
        return None
    return [Tile(lines=side, columns=side, box=box) for box in boxes if box]


def _coordinates(width: int, height: int) -> Any:
    """Red is x and green is y. Blue tells the image from padding."""
    from PIL import Image

    pixels = np.full((height, width, 3), 255, np.uint8)
    pixels[..., 0] = np.round((np.arange(width) + 0.5) / width * 255)
    pixels[..., 1] = np.round((np.arange(height) + 0.5) / height * 255)[:, None]
    return Image.fromarray(pixels)


def _box(tile: np.ndarray, size: tuple[int, int]) -> list[float] | None:
    inside, edges = tile[2] > 250, []
    if len(np.flatnonzero(inside.any(0))) < 2 or len(np.flatnonzero(inside.any(1))) < 2:
        return None
    for colours, places, length in zip(tile[:2], np.nonzero(inside)[::-1], size, strict=True):
        along, shown = (places + 0.5) / len(inside), colours[inside] / 255
        slope, start = np.polyfit(along, shown, 1)
        if slope <= 0 or np.abs(start + slope * along - shown).mean() > _MOST_ERROR + 1 / length:
            return None
        edges.append((start, start + slope))
    return [round(float(edge), 3) + 0.0 for corner in zip(*edges, strict=True) for edge in corner]
