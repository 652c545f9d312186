"""The schema as a later release could have it."""

from contextlib import contextmanager

import numpy as np
import pytest

from lensvllm.store import schema

GIVEN = {"sensor": "text", "requests/images": 2, "steps/shared": True, "workers/watts": 0.5}
FILL = {"sensor": "", "requests/images": -1, "steps/shared": False, "workers/watts": np.nan}


@contextmanager
def later_schema():
    """One more column in each table, and one of each type."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(schema.ROW_COORDINATES, "sensor", ("string", "The kind of input"))
        patch.setitem(schema.REQUEST_COLUMNS, "images", "int32")
        patch.setitem(schema.STEP_COLUMNS, "shared", "bool")
        patch.setitem(schema.WORKER_COLUMNS, "watts", "float32")
        yield
