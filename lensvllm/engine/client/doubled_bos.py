"""The warning for a prompt that begins with two BOS tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lensvllm.errors import warn


def warn_of_doubled_bos(ids: Sequence[int] | np.ndarray, bos: int | None) -> bool:
    """Returns whether it warned."""
    if len(ids) < 2 or not ids[0] == ids[1] == bos:
        return False
    warn(
        f"A prompt begins with two BOS tokens (id {bos}), which the model was not trained on. A "
        "chat template and the tokenizer each add one when a templated text is given as a prompt. "
        "Give the chat's messages, or token ids made with add_special_tokens=False."
    )
    return True
