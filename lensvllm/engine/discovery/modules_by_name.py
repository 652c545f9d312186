"""Learning from one real forward pass what each module returns, and how ranks share it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lensvllm.engine.discovery.structure import (
    ModelStructure,
    MoELayer,
    as_items,
    flat_rows,
    sketch,
)
from lensvllm.engine.taps import ModuleTap, Tap, TapGuard


class ModuleSiteFinder:
    def __init__(self, structure: ModelStructure, guard: TapGuard) -> None:
        self.findings: dict[str, dict[str, Any]] = {}
        """By name, for the modules that returned one row a token."""
        self._structure, self._guard = structure, guard
        self._names: dict[Any, str] = structure.names
        self._latest: list[tuple[str, torch.Tensor]] = []
        self._packed = getattr(structure.model, "packed_modules_mapping", {})

    def taps(self) -> Iterator[Tap]:
        guarded = self._guard.guarded
        for name, module in self._structure.modules.items():
            # Only a dot tells a module's name from a site's.
            if "." in name:
                before = guarded(self._see_shard) if _takes_shards(module) else None
                yield ModuleTap(module, before, guarded(partial(self._see, name, module)))

    def shared_expert(self, experts: MoELayer) -> str | None:
        """The module that vLLM's MoE layer runs as one, or else the one that its block adds."""
        if (own := getattr(experts.runner, "shared_experts", None)) is not None:
            return self._names.get(getattr(own, "_layer", None))
        whole, routed = map(self._sketch, (experts.block, experts.runner))
        if whole is None or routed is None:
            return None
        for child in experts.block.children():
            if child is experts.runner or (added := self._sketch(child)) is None:
                continue
            # Sketches are sums, so they add up as their rows do.
            if np.linalg.norm(routed + added - whole) < 5e-2 * np.linalg.norm(added):
                return self._names[child]
        return None

    def _sketch(self, module: nn.Module) -> np.ndarray | None:
        found = self.findings.get(self._names.get(module, ""))
        is_stream = found and found["width"] == self._structure.hidden
        return np.array(found["sketch"]) if found and is_stream else None

    def _see(self, name: str, module: nn.Module, output: Any) -> None:
        first = next(iter(as_items(output)), None)
        if (rows := flat_rows(first, self._guard.padded_rows)) is None:
            return
        self._latest = [*(seen for seen in self._latest if seen[1] is first), (name, first)]
        self.findings[name] = {
            "calls": self.findings.get(name, {}).get("calls", 0) + 1,
            "width": rows.shape[1],
            "sketch": sketch(rows),
            "is_partial": _takes_shards(module) and not module.reduce_results,
            **self._parts(name, module, rows.shape[1]),
        }

    def _see_shard(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, output in self._latest:
            if args and args[0] is output:
                self.findings[name].setdefault("parts", [[0, self.findings[name]["width"], 1]])

    def _parts(self, name: str, module: nn.Module, width: int) -> dict[str, Any]:
        """The columns of a layer whose output is split between ranks, and fused ones' names."""
        sizes = getattr(module, "output_partition_sizes", [])
        if getattr(module, "gather_output", True) or sum(sizes) != width:
            return {}
        parts: list[list[int]] = []
        for number, size in enumerate(sizes):
            start = parts[-1][1] if parts else 0
            copies = getattr(module, "num_kv_head_replicas", 1) if number else 1
            parts.append([start, start + size, copies])
        owner, _, leaf = name.rpartition(".")
        names = [f"{owner}.{part}" for part in self._packed.get(leaf, ())]
        return {"parts": parts, "names": names if len(names) == len(parts) > 1 else []}


def _takes_shards(module: nn.Module) -> bool:
    return bool(getattr(module, "input_is_parallel", False) and hasattr(module, "reduce_results"))
