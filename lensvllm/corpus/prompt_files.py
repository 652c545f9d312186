"""Opening a file of prompts in the format that its ending names."""

from __future__ import annotations

from pathlib import Path

from lensvllm.corpus.formats.delimited import DelimitedFile
from lensvllm.corpus.formats.json_files import JsonFile, JsonLines
from lensvllm.corpus.formats.rows import RowSource
from lensvllm.corpus.formats.tables import ParquetFile
from lensvllm.corpus.formats.text import COMPRESSIONS, TextFile
from lensvllm.corpus.prompt_columns import Column, PromptColumns
from lensvllm.corpus.prompt_table import PromptTable
from lensvllm.errors import UsageError

_TEXT_FORMATS = {".txt": TextFile, ".jsonl": JsonLines, ".ndjson": JsonLines, ".json": JsonFile}
_DELIMITED = (".csv", ".tsv")


def read_prompt_file(
    file: str | Path,
    column: Column = None,
    encoding: str | None = None,
    *,
    quoting: str | None = None,
    skip_bad: bool = False,
    chat: bool = False,
) -> PromptTable:
    """The keywords are the options of ``lensvllm collect``.

    >>> prompts = read_prompt_file("prompts.csv")
    >>> list(prompts), prompts.labels
    (['Once upon a time', 'x = 1'], {'domain': ['prose', 'code']})
    """
    path, columns = Path(file), PromptColumns(column, "--column")
    is_compressed = path.suffix.lower() in COMPRESSIONS
    kind = Path(path.stem if is_compressed else path).suffix.lower()
    if column is not None and kind == ".txt":
        raise UsageError(f"{path} has one prompt a line and no columns. Drop --column.")
    if quoting is not None and kind not in _DELIMITED:
        raise UsageError(f"{path} is not a .csv or .tsv file. Drop --quoting.")
    rows: RowSource
    if kind in _TEXT_FORMATS:
        rows = _TEXT_FORMATS[kind](path, encoding)
    elif kind in _DELIMITED:
        rows = DelimitedFile(path, encoding, kind == ".tsv", quoting, columns.choose)
    elif path.suffix.lower() == ".parquet":
        rows = ParquetFile(path)
    else:
        raise UsageError(
            f"{path} is not a .txt, .jsonl, .json, .csv, .tsv or .parquet file. Save the prompts "
            "as one of those; its ending tells how it is read. A text file may be compressed, as "
            "in .jsonl.gz, .bz2 or .zst."
        )
    return PromptTable(rows, columns, "skip" if skip_bad else "refuse", chat)
