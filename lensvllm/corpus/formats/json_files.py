"""JSON files: a record on each line, or one list of records. Both are read a record at a time."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lensvllm.corpus.formats.rows import BadRowError, Row
from lensvllm.corpus.formats.text import TextFile
from lensvllm.plan.arguments import short

_PIECE = 1 << 16
_NOT_SPACE = re.compile(r"\S")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} comes twice")
    return entry


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


class JsonFile(TextFile):
    """One list. Hugging Face's ``to_json`` writes a record on each line, so that is taken too."""

    def __iter__(self) -> Iterator[Row]:
        pieces = self.lines(_PIECE)
        line, first = next(((n, p.lstrip()) for n, p in pieces if p.strip()), (1, ""))
        if self._opens_list(first):
            return self._listed(line, first[1:], (piece for _, piece in pieces))
        pieces.close()
        return self._one_a_line()

    def _opens_list(self, first: str) -> bool:
        return first.startswith("[")

    def _one_a_line(self) -> Iterator[Row]:
        for number, line in self.lines():
            if not line.strip():
                continue
            if line.rstrip() in ("[", "{"):
                # Its next lines must not pass as records, even where bad ones are skipped.
                raise self.fault(
                    f"line {number}",
                    "a value of several lines starts here. Put one record on each line, as jq -c "
                    "does, or save one list of records with nothing around it",
                )
            try:
                entry = _storable(_DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                entry = BadRowError(
                    f"{_invalid(error)}: {short(line.strip())}. Put one record on each line, and "
                    "nothing else"
                )
            yield f"line {number}", entry

    def _listed(self, line: int, text: str, pieces: Iterator[str]) -> Iterator[Row]:
        """pyarrow reads no JSON list, and pandas reads one whole and changes its values' types."""
        at, reads, number = 0, 1, 1
        while not text.startswith("]", start := _skip_space(text, at)):
            try:
                entry, end = _DECODER.raw_decode(text, start)
                if not text.startswith((",", "]"), end := _skip_space(text, end)):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
            except (ValueError, RecursionError) as error:
                # The record may only be cut off by the end of what has been read.
                if isinstance(error, json.JSONDecodeError) and (more := [*islice(pieces, reads)]):
                    text, at, reads = "".join([text[at:], *more]), 0, reads * 2
                    continue
                line += text.count("\n", at, getattr(error, "pos", start))
                place = f"record {number} on line {line}"
                raise self.fault(place, f"{_invalid(error)}. Mend it") from None
            line += text.count("\n", at, start)
            yield f"record {number} on line {line}", _storable(entry)
            line += text.count("\n", start, end)
            at, reads, number = end + (text[end] == ","), 1, number + 1
        if text[start + 1 :].strip() or any(map(str.strip, pieces)):
            line += text.count("\n", at, start)
            raise self.fault(
                f"line {line}",
                "the list ends here, and the file goes on. Make it one list, or if each line is "
                "a prompt, name the file .jsonl",
            )


class JsonLines(JsonFile):
    def _opens_list(self, first: str) -> bool:
        """Here a line that starts with a bracket is a chat or token ids, if it is whole."""
        return first.strip() == "["


def _skip_space(text: str, start: int) -> int:
    found = _NOT_SPACE.search(text, start)
    return found.start() if found else len(text)


def _storable(entry: Any) -> Any:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    try:
        json.dumps(entry, ensure_ascii=False).encode()
    except (UnicodeError, RecursionError) as error:
        return BadRowError(f"this is not valid text ({error}). Mend it")
    return entry


def _invalid(error: Exception) -> str:
    return f"this is not valid JSON ({getattr(error, 'msg', error)})"
