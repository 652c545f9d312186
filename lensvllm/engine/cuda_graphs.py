"""Whether an engine replays CUDA graphs. Clients ask too, so this must not import torch."""

from __future__ import annotations

from typing import Any


def has_graphs(config: Any) -> bool:
    mode = config.compilation_config.cudagraph_mode
    return mode is not None and mode.name != "NONE"
