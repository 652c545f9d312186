"""Kinds of argument: which awkward values each one reads, and as what. It refuses all others."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from lensvllm.plan.arguments import MOST_ITEMS

MOST_READ = MOST_ITEMS + 1


class Endless:
    """Good values over and over. It does end, far past any limit, so that a failing test ends."""

    def __init__(self, values):
        self._count = itertools.count()
        pairs = zip(itertools.cycle(values), self._count, strict=False)
        self.values = map(operator.itemgetter(0), itertools.islice(pairs, 2 * MOST_READ))

    def consumed(self):
        return next(self._count)


def _keyed_by(values):
    try:
        return dict.fromkeys(values, values[0])
    except TypeError:
        return dict.fromkeys(map(str, values), values[0])


# Each is made of the kind's own good values where it can be, so that a careless reading succeeds.
PROBES = {
    "dict": _keyed_by,
    "empty_dict": lambda values: {},
    "text": lambda values: "no",
    "digits": lambda values: "1",
    "empty_text": lambda values: "",
    "surrogate": lambda values: "a\ud800",
    "long_text": lambda values: "x" * 100_000,
    "bytes": lambda values: b"\x01" * len(values),
    "true": lambda values: True,
    "float": lambda values: 1.0,
    "nan": lambda values: float("nan"),
    "complex": lambda values: np.full(len(values), 1 + 1j) if len(values) > 1 else 1 + 1j,
    "bools": lambda values: [True] * len(values),
    "floats": lambda values: [1.0] * len(values),
    "series": lambda values: pd.Series(np.fromiter(values, object)).infer_objects(),
    "generator": lambda values: (value for value in values),
    "empty": lambda values: [],
    "endless": Endless,
    "huge_range": lambda values: range(10**12),
    "long_list": lambda values: values * (MOST_READ // len(values) + 1),
}


@dataclass(frozen=True)
class Kind:
    example: object
    """A good value, in its plainest spelling."""
    values: list
    reads: dict = field(default_factory=dict)
    """For each probe that has a meaning, the plain spelling of that meaning."""
    probes: dict = field(default_factory=dict)
    """Probes in the place of the usual ones. ``None`` leaves one out."""
    put: Callable = lambda value: value
    """Where the value lies in the argument."""

    def reading(self, **reads):
        return replace(self, reads=self.reads | reads)

    def refusing(self, *probes):
        return replace(self, reads={p: as_ for p, as_ in self.reads.items() if p not in probes})

    def with_probes(self, **probes):
        return replace(self, probes=self.probes | probes)

    def inside(self, put):
        return replace(self, put=put)


def one(example):
    """An integer, a word or an object, for which nothing else stands."""
    return Kind(example, [example])


def several(*values):
    """A list, for which a Series or a generator may stand."""
    return Kind(list(values), list(values), {"series": list(values), "generator": list(values)})


def vector(*values):
    """A Series gives its values. A list of truth values is a mask of ones and zeros."""
    ones = np.ones(len(values))
    reads = {"series": np.array(values), "floats": ones, "bools": ones}
    return Kind(list(values), list(values), reads)


def number(example):
    return one(example).reading(float=1)


def listed(*values):
    """Only a list or a tuple."""
    return Kind(list(values), list(values))


FLAG = one(True).reading(true=True)
TEXT = one("no").reading(text="no", digits="1")
# With no slash, these would be names to look up on the hub.
NO_HUB_NAMES = {"text": lambda values: "./no", "digits": lambda values: "./1"}
