"""Tables whose columns have types: Parquet files, DataFrames and Hugging Face datasets."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lensvllm.corpus.formats.rows import Row, RowSource
from lensvllm.corpus.formats.text import open_bytes
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import plain

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20
_PANDAS_INDEX = "__index_level_"


class _Table(RowSource):
    def __iter__(self) -> Iterator[Row]:
        for number, row in enumerate(self._rows()):
            cells = {n: _python(v) for n, v in row.items() if not n.startswith(_PANDAS_INDEX)}
            yield f"row {number}", cells

    @abstractmethod
    def _rows(self) -> Iterator[Mapping[str, Any]]: ...


class ParquetFile(_Table):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path

    def _rows(self) -> Iterator[Mapping[str, Any]]:
        with open_bytes(self._path) as file:
            try:
                table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                self.require_distinct("its columns", table.schema_arrow.names)
                index = _range_index(table)
                batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
                for number, row in enumerate(r for batch in batches for r in batch.to_pylist()):
                    yield {name: values[number] for name, values in index.items()} | row
            except (pa.ArrowException, UnicodeError, OverflowError) as error:
                raise UsageError(f"Cannot read {self.name} as Parquet: {error}") from error


class _Frame(_Table):
    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__("The DataFrame")
        named = [n for n in frame.index.names if n is not None and n not in frame.columns]
        self._frame = frame.reset_index(named) if named else frame

    def _rows(self) -> Iterator[Mapping[str, Any]]:
        names = list(map(str, self._frame.columns))
        self.require_distinct("its columns", names)
        for cells in self._frame.itertuples(index=False, name=None):
            yield dict(zip(names, cells, strict=True))


class _Dataset(_Table):
    def __init__(self, dataset: Any) -> None:
        super().__init__("The Dataset")
        # A format such as numpy's rounds values. A transform of the user's must still be applied.
        if (shown := dataset.format)["type"] != "custom":
            dataset = dataset.with_format(None, shown["columns"], shown["output_all_columns"])
        self._dataset = dataset

    def _rows(self) -> Iterator[Mapping[str, Any]]:
        for batch in self._dataset.iter(_BATCH_ROWS):
            for cells in zip(*batch.values(), strict=True):
                yield dict(zip(batch, cells, strict=True))


def table_rows(given: Any) -> RowSource | None:
    """The rows of a DataFrame or a ``datasets.Dataset``, and ``None`` for anything else."""
    if isinstance(given, pd.DataFrame):
        return _Frame(given)
    # Whoever has a Dataset has imported its package.
    is_dataset = "datasets" in sys.modules and isinstance(
        given, getattr(sys.modules["datasets"], "Dataset", ())
    )
    return _Dataset(given) if is_dataset else None


def _range_index(table: pq.ParquetFile) -> dict[str, range]:
    """pandas writes an index of evenly spaced numbers as metadata, even one with a name."""
    entries = (table.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    named = (one for one in entries if isinstance(one, dict) and one["name"] is not None)
    ranges = {str(one["name"]): range(one["start"], one["stop"], one["step"]) for one in named}
    # Tools that filter the rows leave the metadata as it was.
    return {n: values for n, values in ranges.items() if len(values) == table.metadata.num_rows}


def _python(value: Any) -> Any:
    """Lists for arrays, Python's scalars for numpy's, and ``None`` for each of pandas' gaps."""
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {name: _python(part) for name, part in value.items()}
    value = plain(value)
    if isinstance(value, list | tuple | np.ndarray):
        return [_python(part) for part in value]
    return None if pd.api.types.is_scalar(value) and pd.isna(value) else value
