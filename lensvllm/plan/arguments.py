"""Reading the arguments of public calls. Each has one meaning, or gets a short ``UsageError``.

Every function takes the value first, and then the argument's name for the message. None of them
reads a dict as its keys, a text as its characters, or a truth value or a float as an integer, and
none reads an iterable past a limit. ``plan/vectors.py`` does the same for arrays of numbers.
"""

from __future__ import annotations

import math
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError, did_you_mean, warn

MOST_ITEMS = 1 << 20
"""How long a list may be, where nothing else bounds it."""
_MOST_BITS = 256
_MOST_CHARACTERS = 100
_LONGEST_PATH = 4096


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an integer of thousands of digits.
        return repr(x) if x.bit_length() <= _MOST_BITS else "<a huge integer>"

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, np.generic):
            return self.repr1(x.item(), level) if x.dtype.kind in "biufU" else repr(x)
        if isinstance(x, bytes | bytearray):
            return repr(x[:20]) + "..." * (len(x) > 20)
        if isinstance(shape := getattr(x, "shape", None), tuple):
            return f"<{type(x).__name__} of shape {tuple(shape)}>"
        return " ".join(super().repr_instance(x, level).split())


def short(value: Any) -> str:
    """A repr of one line and at most 100 characters. Use it in messages, in place of ``!r``.

    >>> short(list(range(10**6))), short(np.zeros((3, 2)))
    ('[0, 1, 2, 3, 4, 5, ...]', '<ndarray of shape (3, 2)>')
    """
    shown = _ShortRepr().repr(value)
    return shown if len(shown) <= _MOST_CHARACTERS else f"{shown[: _MOST_CHARACTERS - 3]}..."


def plain(value: Any) -> Any:
    """A Python scalar in place of a numpy, torch or xarray one, such as the result of ``idxmax``.

    Dates and durations stay numpy's, because ``item()`` can turn them into integers.
    """
    if getattr(value, "ndim", None) != 0:
        return value
    if hasattr(value, "detach"):
        return value.item()
    array = np.asarray(value)
    return array[()] if array.dtype.kind in "mM" else array.item()


def is_integer(value: Any) -> bool:
    if type(value) is int:
        return True
    return isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64)


def is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def is_several(given: Any) -> bool:
    """Whether iterating over it gives its values. A text, a dict and a DataFrame do not."""
    return (
        isinstance(given, Iterable)
        and not isinstance(given, str | bytes | bytearray | Mapping)
        and getattr(given, "ndim", None) != 0
        and not hasattr(type(given), "columns")
    )


def items(
    given: Any,
    argument: str,
    wanted: str = "a list",
    *,
    most: int = MOST_ITEMS,
    ordered: bool = False,
) -> list[Any]:
    """The values of a list, array, Series, generator or the like. It may be empty.

    At most ``most + 1`` values are read, so an endless iterable is refused. ``wanted`` ends the
    sentence "``argument`` must be". ``ordered`` refuses a set, for lists whose order has a meaning.

    >>> items((n * n for n in range(3)), "sizes", "a list of integers", most=100)
    [0, 1, 4]
    """
    if not is_several(given):
        advice = " For a dict's keys or values, make a list of them." * isinstance(given, Mapping)
        raise WrongTypeError(f"{argument} must be {wanted}, not {short(given)}.{advice}")
    if ordered and isinstance(given, set | frozenset):
        raise WrongTypeError(f"{argument} needs its values in order, not a set. Give a list.")
    # len() fails on a range of more than 2**63 numbers.
    known = given[: most + 1] if isinstance(given, range) else given
    if not (isinstance(known, Sized) and len(known) > most):
        source = given.values if hasattr(given, "dims") else given
        # tolist() is far quicker than iterating, but turns numpy's dates into integers.
        is_dates = getattr(getattr(source, "dtype", None), "kind", "") in ("m", "M")
        is_quick = hasattr(source, "tolist") and not is_dates
        values = source.tolist() if is_quick else list(islice(source, most + 1))
        if len(values) <= most:
            return values
    raise UsageError(
        f"{argument} has more than {most:,} values: {short(given)}. It must be {wanted}."
    )


def most_for(given: Any) -> int:
    """``most`` for a list that grows with the data. One that is in memory is its own limit."""
    is_held = isinstance(given, list | tuple | set | frozenset) or getattr(given, "ndim", 0) == 1
    return max(len(given), MOST_ITEMS) if is_held else MOST_ITEMS


def warn_if_shuffled(given: Any, argument: str) -> None:
    """For a Series, or an xarray's last dimension, that is read in order and not by its index."""
    if hasattr(given, "dims"):
        index = given.indexes.get(given.dims[-1]) if given.dims else None
    else:
        index = given.index if hasattr(given, "iloc") and given.ndim == 1 else None
    if index is None or index.dtype.kind not in "iu" or index.is_monotonic_increasing:
        return
    if index.is_unique:
        sort = f".sortby({index.name!r})" if hasattr(given, "dims") else ".sort_index()"
        warn(
            f"{argument} has an index that is out of order. It is read in the order of its values, "
            f"not by that index. Pass .to_numpy() for that reading, or {sort} for the other."
        )


def integer(value: Any, argument: str, least: int | None = None, most: int | None = None) -> int:
    """One whole number, from ``least`` to ``most`` inclusive. ``True`` and ``2.0`` are refused.

    >>> integer(np.int16(3), "controls", least=0)
    3
    """
    found = plain(value)
    is_whole = is_integer(found) and int(found).bit_length() <= _MOST_BITS
    if is_whole and (least is None or found >= least) and (most is None or found <= most):
        return int(found)
    raise (UsageError if is_whole else WrongTypeError)(
        f"{argument}={short(found)} must be an integer{_limits(least, most)}."
    )


def integers(
    given: Any, argument: str, *, empty: bool = False, most: int = MOST_ITEMS, ordered: bool = False
) -> list[int]:
    """One integer or several, in the order given. ``most`` and ``ordered`` are as for ``items``.

    >>> integers(3, "head"), integers(np.array([4, -1]), "head")
    ([3], [4, -1])
    """
    wanted = "an integer or a list of integers"
    if is_integer(one := plain(given)):
        values = [one]
    else:
        values = items(given, argument, wanted, most=most, ordered=ordered)
    if set(map(type, values)) - {int}:
        values = [plain(value) for value in values]
        if not all(map(is_integer, values)):
            raise WrongTypeError(f"{argument} must be {wanted}, not {short(given)}.")
        values = [int(value) for value in values]
    if not values and not empty:
        raise UsageError(f"{argument} is empty. Name at least one, or leave it out.")
    return values


def numbers_below(given: Any, count: int, argument: str, owner: str) -> list[int]:
    """Integers from 0 to ``count - 1``, maybe none. ``owner`` is as in "its experts are"."""
    numbers = integers(given, argument, empty=True)
    if outside := [number for number in numbers if not 0 <= number < count]:
        raise UsageError(f"{argument} names {short(outside[0])}, and {owner} 0 to {count - 1}.")
    return numbers


def integer_slice(given: slice, argument: str) -> slice:
    """A slice whose start, stop and step are each a Python integer or ``None``."""
    ends = [plain(end) for end in (given.start, given.stop, given.step)]
    if not all(end is None or is_integer(end) for end in ends):
        raise WrongTypeError(f"{argument}={short(given)} must be a slice of integers.")
    return slice(*(None if end is None else int(end) for end in ends))


def number(
    value: Any,
    argument: str,
    least: float | None = None,
    most: float | None = None,
    *,
    finite: bool = True,
) -> float:
    """One real number, from ``least`` to ``most`` inclusive. It is never NaN, a text or ``True``.

    >>> number(2, "scale"), number(math.inf, "tolerance", least=0, finite=False)
    (2.0, inf)
    """
    found = plain(value)
    low, high = -math.inf if least is None else least, math.inf if most is None else most
    if is_real(found) and low <= found <= high:
        if abs(found) < 1 << 1023:
            return float(found)
        if not finite:
            return math.inf if found > 0 else -math.inf
    raise (UsageError if is_real(found) else WrongTypeError)(
        f"{argument}={short(found)} must be a {'finite ' * finite}number{_limits(least, most)}."
    )


def flag(value: Any, argument: str, advice: str = "") -> bool:
    """``True`` or ``False``, for which 1, 0 and ``None`` also stand. ``"no"`` is refused.

    >>> flag(np.True_, "progress"), flag(0, "progress")
    (True, False)
    """
    found = plain(value)
    if found is None or (isinstance(found, int) and found in (0, 1)):
        return bool(found)
    raise WrongTypeError(f"{argument}={short(found)} must be True or False.{advice}")


def choice(value: Any, argument: str, choices: Sequence[str]) -> str:
    """One of a few words.

    >>> choice("mean", "how", ("mean", "last"))
    'mean'
    """
    found = plain(value)
    if not isinstance(found, str) or found not in choices:
        raise UsageError(
            f"{argument}={short(found)} must be {' or '.join(map(repr, choices))}."
            f"{did_you_mean(found, choices)}"
        )
    return str(found)


def valid_text(value: Any, argument: str) -> str:
    """A text that can be tokenized and stored as UTF-8, so one with no lone surrogate.

    >>> valid_text("café", "title")
    'café'
    """
    found = plain(value)
    if not isinstance(found, str):
        raise WrongTypeError(f"{argument} must be text, not {short(found)}.")
    try:
        found.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{argument} is not valid Unicode: character {error.start:,} is the lone surrogate "
            f"{found[error.start]!r}. Mend it, as with text.encode(errors='replace').decode()."
        ) from None
    return found


def valid_path(value: Any, argument: str) -> str:
    """A path, URL or name as text, which the system can take. It need not exist.

    >>> valid_path("run.zarr", "store")
    'run.zarr'
    """
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str):
        raise WrongTypeError(f"{argument} must be a path, not {short(value)}.")
    if not 0 < len(text) <= _LONGEST_PATH or "\0" in text:
        raise UsageError(f"{argument}={short(text)} is not a path. Give a file's or folder's name.")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        valid_text(text, argument)
    return text


def require_valid_texts(given: Any, argument: str) -> None:
    """``valid_text`` for each text within lists and dicts, such as a prompt or a chat."""
    if isinstance(given, str):
        if not given.isascii():
            valid_text(given, argument)
    elif isinstance(given, Mapping):
        for part in given.items():
            require_valid_texts(part, argument)
    elif isinstance(given, list | tuple) and given and not isinstance(given[0], Real):
        for part in given:
            require_valid_texts(part, argument)


def _limits(least: float | None, most: float | None) -> str:
    if least is None:
        return "" if most is None else f" of at most {most:,}"
    return f" of at least {least:,}" if most is None else f" from {least:,} to {most:,}"
