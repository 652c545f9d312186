"""Activation ranges by name, as labelled arrays, and the channels that stand out in them."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.arguments import short
from lensvllm.store.range_table import EXPERT, InputRange, RangeTable


def absmax(one: InputRange) -> np.ndarray:
    return np.maximum(np.abs(one.values[0]), np.abs(one.values[1]))


def each_expert(one: InputRange) -> Iterator[tuple[str, InputRange]]:
    assert one.expert_name is not None
    for expert, count in enumerate(one.count):
        name = one.expert_name.replace(EXPERT, str(expert))
        yield name, InputRange(one.values[:, expert], count, one.layer)


def matching(table: RangeTable, name: str) -> dict[str, InputRange]:
    """The input of that name, or those whose names end so. It may be the name of one expert's."""
    if not isinstance(name, str):
        raise WrongTypeError(
            f"A projection's name is text such as {next(iter(table.inputs), 'lm_head')!r}, not "
            f"{short(name)}. ranges.names lists them."
        )
    if name in table.inputs:
        return {name: table.inputs[name]}

    def ends_so(whole: str, ending: str = name) -> bool:
        return f".{whole}".endswith(f".{ending}")

    if found := {whole: one for whole, one in table.inputs.items() if ends_so(whole)}:
        return found
    # Without its last number, the name of one expert's projection is that of all.
    stacked = re.sub(r"\.\d+(?=\D*(w\d)?$)", "", name, count=1)
    for whole, one in table.inputs.items():
        if one.expert_name and ends_so(whole, stacked):
            if not (own := {n: its for n, its in each_expert(one) if ends_so(n)}):
                raise UsageError(
                    f"There is no {short(name)}: its experts are 0 to {len(one.count) - 1}."
                )
            found |= own
    if found:
        return found
    for whole, reason in table.attributes["missing"].items():
        if ends_so(whole) or ends_so(whole, stacked):
            raise UnsupportedError(f"There are no ranges for {whole}: {reason}.")
    raise UsageError(
        f"There are no ranges for {short(name)}.{did_you_mean(name[:200], table.inputs)} "
        "ranges.names lists those that there are."
    )


def dataset(table: RangeTable, name: str) -> xr.Dataset:
    (whole, one), *others = matching(table, name).items()
    if others:
        raise UsageError(
            f"{short(name)} is the ending of {len(others) + 1} names, such as {whole!r} and "
            f"{others[0][0]!r}. Give one of them."
        )
    dims = ("expert", "channel")[1 - one.values.ndim :]
    low, high, mean, variance = one.values.copy()
    values = {"min": low, "max": high, "absmax": absmax(one), "mean": mean, "variance": variance}
    coordinates = {dim: (dim, np.arange(size)) for dim, size in zip(dims, low.shape, strict=True)}
    return xr.Dataset(
        {statistic: (dims, array) for statistic, array in values.items()}
        | {"count": (dims[:-1], one.count.copy())},
        coordinates | {"observed": (dims[:-1], one.count > 0)},
        {"name": whole},
    )


def peaks(one: InputRange) -> np.ndarray:
    """Each channel's absolute maximum, over all experts that saw a row."""
    if one.expert_name is None:
        return absmax(one)
    seen = absmax(one)[one.count > 0]
    return seen.max(0) if len(seen) else np.full(one.values.shape[-1], np.nan, np.float32)


def over_median(values: np.ndarray) -> np.ndarray:
    """As multiples of the median channel's."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return values / np.median(values, -1, keepdims=True)


def summary(table: RangeTable) -> pd.DataFrame:
    lines = []
    for one in table.inputs.values():
        values = peaks(one)
        channel, has_experts = int(values.argmax()), one.expert_name is not None
        lines.append(
            (
                one.layer,
                len(values),
                len(one.count) if has_experts else None,
                int((one.count == 0).sum()) if has_experts else None,
                float(values[channel]),
                channel if one.count.any() else None,
                float(over_median(values)[channel]),
            )
        )
    columns = ["layer", "channels", "experts", "unobserved", "absmax", "peak_channel", "ratio"]
    frame = pd.DataFrame(lines, pd.Index(list(table.inputs), name="name"), columns)
    return frame.astype(dict.fromkeys(["layer", "experts", "unobserved", "peak_channel"], "Int64"))


def peaks_by_row(table: RangeTable, name: str) -> xr.DataArray:
    """(layer, channel) for one projection in every layer; (expert, channel) for one of experts."""
    found = matching(table, name)
    (first, one), *others = found.items()
    if one.expert_name and not others:
        return dataset(table, first)["absmax"].assign_attrs(name=first)
    kinds = {_after_layer(whole, its): its.values.shape[-1] for whole, its in found.items()}
    if len(kinds) > 1:
        raise UsageError(
            f"{short(name)} is the ending of {', '.join(map(repr, kinds))}. Give one of them."
        )
    if len(widths := {its.values.shape[-1] for its in found.values()}) > 1:
        raise UsageError(
            f"{short(name)} has {sorted(widths)} channels in different layers. Name one."
        )
    return xr.DataArray(
        np.stack([peaks(its) for its in found.values()]),
        {"layer": ["head" if its.layer is None else its.layer for its in found.values()]},
        ("layer", "channel"),
        attrs={"name": next(iter(kinds)) if others else first},
    )


def first_kind(table: RangeTable) -> str:
    """The ending that the first projection shares with its like in the other layers."""
    return _after_layer(*next(iter(table.inputs.items())))


def _after_layer(name: str, one: InputRange) -> str:
    return name.partition(f".{one.layer}.")[2] or name
