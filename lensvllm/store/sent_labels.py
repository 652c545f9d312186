"""Turning the labels that API clients sent with their requests into labels of the store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lensvllm.errors import UsageError
from lensvllm.store.labels import Label
from lensvllm.store.request import Request
from lensvllm.store.source import apply_edits
from lensvllm.store.waiting import request_key, request_keys
from lensvllm.store.writer import Writer


class SentLabels:
    """They are in each request's ``settings`` too, which is committed with its rows."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        """By name: why a label could not be stored."""
        self._due: dict[int, dict[str, Any]] = {}

    def note(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if labels := request.settings.get("labels"):
                self._due[request_key(request.prompt_index, request.sample)] = labels

    def commit(self, writer: Writer) -> None:
        """Label those of the requests that have been committed."""
        if not self._due:
            return
        stored, keys = writer.committed(), list(self._due)
        by_name: dict[str, dict[int, Any]] = defaultdict(dict)
        for key, place in zip(keys, pd.Index(request_keys(stored)).get_indexer(keys), strict=True):
            for name, value in self._due.pop(key).items() if place >= 0 else ():
                by_name[name][place] = value
        labels: dict[str, Label] = {}
        for name, values in by_name.items():
            try:
                new = Label.encode(name, "request", np.array(list(values.values()), object))
                labels |= apply_edits(stored, {name: (np.array(list(values)), new)})
            except UsageError as error:
                self.problems[name] = str(error)
        if labels:
            writer.commit_labels(labels)
