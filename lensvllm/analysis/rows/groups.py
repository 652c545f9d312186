"""What a name means in ``select`` and ``by=``, and the groups of rows that ``by=`` makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import require_room, require_tokens
from lensvllm.analysis.rows.blockwise import RowValues, row_parts, sum_groups, sum_rows
from lensvllm.analysis.rows.coding import factorize_rows
from lensvllm.errors import UsageError, WrongTypeError, did_you_mean, warn
from lensvllm.plan.arguments import short
from lensvllm.store.snapshot import Snapshot

By = str | Sequence[str] | None


def names(snapshot: Snapshot) -> list[str]:
    """Everything that rows can be selected and grouped by."""
    along_rows = [str(n) for n, values in snapshot.rows.coords.items() if values.dims == ("token",)]
    return list(dict.fromkeys([*snapshot.labels, *along_rows, *snapshot.requests.columns]))


@dataclass(frozen=True)
class CodedValues:
    """The values of one name, for each request or for each row."""

    per_request: bool
    codes: np.ndarray
    """Indexes into ``values``, or -1 where there is no value."""
    values: np.ndarray
    """Distinct and ascending."""

    @classmethod
    def read(cls, snapshot: Snapshot, name: str) -> CodedValues:
        known, requests = names(snapshot), snapshot.requests
        if not isinstance(name, str) or name not in known:
            raise UsageError(
                f"This trace has no label, row coordinate or request column {short(name)}."
                f"{did_you_mean(name, known)} It has {', '.join(known)}. "
                "trace.label(name=[...]) adds a label."
            )
        per_request = name == "request" or name in requests.columns
        if not per_request and name not in snapshot.labels:
            # These describe only the last token of those that a mean was taken of.
            require_tokens(snapshot, f"Selecting or grouping by {name}")
        if per_request:
            codes, values = pd.factorize(
                requests.index if name == "request" else requests[name], sort=True
            )
        else:
            codes, values = factorize_rows(snapshot.rows.variables[name])
        # Gaps turn a label's integers into floats, and its truth values into objects.
        dtype = snapshot.labels[name].values.dtype if name in snapshot.labels else None
        return cls(per_request, codes, np.asarray(values, dtype))

    @classmethod
    def of_rows(cls, snapshot: Snapshot, name: str) -> CodedValues:
        """For each row, and with only the values that some row has."""
        if not (column := cls.read(snapshot, name)).per_request:
            return column
        rows = snapshot.requests["rows"].to_numpy()
        used = np.unique(column.codes[(rows > 0) & (column.codes >= 0)])
        codes = np.where(column.codes < 0, -1, np.searchsorted(used, column.codes))
        return cls(False, np.repeat(codes.astype(np.int32), rows), column.values[used])


@dataclass(frozen=True)
class Groups:
    """Each row's place in the grid of all combinations of the ``by`` values, or -1."""

    codes: np.ndarray
    coords: dict[str, np.ndarray]
    unlabelled: int = 0

    @classmethod
    def of(cls, snapshot: Snapshot, by: By, cells: Sequence[int] = ()) -> Groups:
        """``cells`` is the shape of one group's result, so that too large a table is refused."""
        groups = cls(np.zeros(snapshot.rows.sizes["token"], np.int32), {})
        for name in names_in(by):
            groups = groups.split(name, CodedValues.of_rows(snapshot, name), cells)
        unlabelled = int((groups.codes < 0).sum())
        if unlabelled == len(groups.codes):
            raise UsageError(
                f"by={by!r} leaves no row: none of those selected has a value for it. "
                "Label them with trace.label(...), or select others."
            )
        if unlabelled:
            warn(
                f"by={by!r} leaves out {unlabelled:,} of {len(groups.codes):,} rows, which have "
                "no value for it. Label them, or select the others first."
            )
        return cls(groups.codes, groups.coords, unlabelled)

    def split(self, name: str, column: CodedValues, cells: Sequence[int]) -> Groups:
        """With one more dimension."""
        coords = {**self.coords, name: column.values}
        require_room(
            f"Grouping by {' and '.join(coords)}",
            [*map(len, coords.values()), *cells],
            "Group by something coarser, or narrow the trace first with trace.select(...), "
            "which also takes layer= and moe_layer=.",
        )
        # There are no more groups than a table has room for, so 32 bits hold their numbers.
        codes = self.codes * np.int32(len(column.values))
        codes += column.codes
        codes[(self.codes < 0) | (column.codes < 0)] = -1
        return Groups(codes, coords, self.unlabelled)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def tokens(self) -> np.ndarray:
        """How many rows each group has."""
        counts = np.zeros(self.count + 1, np.int64)
        for part in row_parts(len(self.codes)):
            np.add.at(counts, self.codes[part], 1)
        return counts[:-1]

    def sum(self, work: Callable[..., np.ndarray], *inputs: RowValues) -> np.ndarray:
        return sum_groups(work, self.codes, self.count, *inputs)

    def mean(self, function: Callable[..., np.ndarray], *inputs: RowValues) -> np.ndarray:
        """Each group's mean of a function of the rows."""
        sums = self.sum(lambda codes, n, *blocks: sum_rows(codes, n, function(*blocks)), *inputs)
        return self.per_token(sums)

    def per_token(self, sums: np.ndarray) -> np.ndarray:
        return ratio(sums, self.tokens.reshape(-1, *[1] * (sums.ndim - 1)))

    def per_group(self, values: np.ndarray) -> Any:
        """One number for each group as an attribute: a float, or an array along ``by``."""
        return values.reshape(self.shape) if self.coords else float(values[0])

    def array(
        self, values: np.ndarray, dims: Mapping[str, Any], name: str, description: str, chance: Any
    ) -> xr.DataArray:
        """Label values that have a line for each group, followed by ``dims``."""
        for dim in self.coords.keys() & dims.keys():
            raise UsageError(
                f"{name}() has a dimension {dim!r} of its own. Give that label another name."
            )
        result = xr.DataArray(
            values.reshape((*self.shape, *values.shape[1:])),
            {**self.coords, **{dim: np.asarray(labels) for dim, labels in dims.items()}},
            (*self.coords, *dims),
            name,
            {"description": description, "chance": chance, "tokens": int(self.tokens.sum())},
        )
        if self.coords:
            result.coords["tokens"] = (tuple(self.coords), self.tokens.reshape(self.shape))
        if self.unlabelled:
            result.attrs["unlabelled_tokens"] = self.unlabelled
        return result


def ratio(top: Any, bottom: Any) -> np.ndarray:
    """A quotient that is NaN, with no warning, where there was nothing to count."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.true_divide(top, bottom)


def names_in(by: By) -> list[str]:
    asked = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if not all(isinstance(name, str) for name in asked):
        raise WrongTypeError(
            f"by= takes a name or a list of names, not a {type(by).__name__} of values. Store "
            "the values first, with trace.label(name=...) or trace.label_tokens(name=...)."
        )
    if len(set(asked)) < len(asked):
        raise UsageError(f"by={short(by)} names something twice. Give each name once.")
    for name in set(asked) & {"layer", "moe_layer", "expert", "slot", "hidden", "head", "kv_head"}:
        raise UsageError(
            f"by={name!r} is not needed: by= groups rows, and a result keeps its {name} "
            "dimension where it has one."
        )
    return [str(name) for name in asked]
