"""A coordinate or label as codes into its distinct values, at four bytes a row."""

from __future__ import annotations

import numpy as np
import pandas as pd

from lensvllm.analysis.rows.blockwise import RowValues, row_parts


def factorize_rows(rows: RowValues) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place among the ascending distinct values, or -1 for a gap, and those values."""
    codes, found, count = np.empty(len(rows), np.int32), [np.empty(0, rows.dtype)], 0
    for part in row_parts(len(rows)):
        own, values = pd.factorize(np.asarray(rows[part]))
        codes[part] = np.where(own < 0, -1, own + count)
        found.append(values)
        count += len(values)
    merged, values = pd.factorize(np.concatenate(found), sort=True)
    places = np.append(merged, -1)
    for part in row_parts(len(rows)):
        codes[part] = places[codes[part]]
    return codes, values
