"""Any result of a public call, as data that ``np.testing.assert_equal`` can compare."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import lensvllm
from lensvllm.analysis.rows.batches import Batches

# These differ from one run to the next.
_INCIDENTAL = ("step", "source")


def as_data(result):
    if isinstance(result, lensvllm.Trace):
        rows = result._snapshot.rows.variables
        return {name: rows[name].values for name in rows if name not in _INCIDENTAL}
    if isinstance(result, xr.DataArray):
        return result.values, {name: one.values for name, one in result.coords.items()}
    if isinstance(result, xr.Dataset):
        return {name: one.values for name, one in result.variables.items()}
    if isinstance(result, pd.DataFrame):
        return result.to_csv()
    if isinstance(result, lensvllm.Ranges):
        return as_data(result.table)
    if isinstance(result, lensvllm.Comparison):
        return as_data(result.pairs), as_data(result.errors)
    if isinstance(result, lensvllm.BatchSensitivity):
        return as_data(result.trace)
    if isinstance(result, lensvllm.Attribution):
        return as_data(result._whole), as_data(result._units)
    if isinstance(result, lensvllm.Probes):
        return as_data(result._fitted)
    if isinstance(result, lensvllm.RunCost):
        return as_data(result.steps)
    if isinstance(result, lensvllm.Explorer):
        return vars(result.focus), repr(result)
    if isinstance(result, Path):
        return result.name, result.read_text()
    if hasattr(result, "to_plotly_json"):
        return result.to_json()
    if hasattr(result, "state_dict"):
        return {name: one.float().numpy() for name, one in result.state_dict().items()}
    if dataclasses.is_dataclass(result):
        fields = (field.name for field in dataclasses.fields(result))
        return {name: as_data(getattr(result, name)) for name in fields if name[0] != "_"}
    if isinstance(result, Mapping):
        return {name: as_data(part) for name, part in result.items()}
    if isinstance(result, list | tuple | Batches):
        return [as_data(part) for part in result]
    return result


def are_same(data, other):
    try:
        np.testing.assert_equal(data, other)
    except AssertionError:
        return False
    return True
