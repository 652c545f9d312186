"""What the checkpoint calls the projections that vLLM has renamed, fused or stacked.

The names of the checkpoint's tensors are followed through the model's own rules for loading them.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import nn

from lensvllm.engine.discovery.structure import ModelStructure, MoELayer
from lensvllm.store.range_table import EXPERT

_FILES = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json")
_MATRIX = re.compile(r"(.*)\.(?:weight|qweight|weight_packed)|(.*_proj)(?:_blocks)?")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_DOWN = re.compile(r"\b(w2|down)")
_USUAL = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class CheckpointNames:
    """Where the checkpoint cannot be listed, vLLM's names stand in, with fused ones taken apart."""

    def __init__(self, structure: ModelStructure, config: Any) -> None:
        self._own = structure.names
        self._packed: dict[str, list[str]] = {}
        for module in structure.modules.values():
            self._packed |= getattr(module, "packed_modules_mapping", None) or {}
        self._found: dict[Any, list[str]] = defaultdict(list)
        for key in _tensor_names(config):
            if (matrix := _MATRIX.fullmatch(key)) and not _LATER_EXPERT.search(key):
                self._follow(structure.model, key, matrix[1] or matrix[2])

    def of_linear(self, module: nn.Module) -> list[str]:
        owner, dot, leaf = self._own[module].rpartition(".")
        parts = self._packed.get(leaf, [leaf])
        if not (found := self._found.get(module)):
            return [owner + dot + part for part in parts]
        order = {part: place for place, part in enumerate(parts)}
        return sorted(set(found), key=lambda name: (order.get(name.rpartition(".")[2], 0), name))

    def of_experts(self, experts: MoELayer, is_down: bool) -> list[str]:
        """Each has ``EXPERT`` in it: at its end, if the checkpoint stacks all in one tensor."""
        if found := self._found.get((id(experts.runner.router), is_down)):
            return [
                name.replace(".experts.0.", f".experts.{EXPERT}.")
                if ".experts.0." in name
                else f"{name}.{EXPERT}"
                for name in sorted(set(found))
            ]
        layer, owner = experts.runner.routed_experts, self._own[experts.runner]
        parts = (getattr(layer, f"ckpt_{n}_proj_name") for n in (["gate", "up"], ["down"])[is_down])
        return [f"{owner.removesuffix('.base_layer')}.{EXPERT}.{part}" for part in parts if part]

    def _follow(self, module: nn.Module, rest: str, name: str) -> None:
        """Go down to the module that the tensor is loaded into, renaming it as each one would."""
        while True:
            if (mapper := getattr(module, "hf_to_vllm_mapper", None)) is not None:
                if not (renamed := mapper.apply_list([rest])):
                    return
                rest = renamed[0]
            head, _, tail = rest.partition(".")
            fused = [n for n, parts in (_USUAL | self._packed).items() if head in parts]
            children = (module._modules.get(child) for child in (head, *fused))
            child = next((child for child in children if child is not None), None)
            if child is None or head == "routed_experts":
                break
            module, rest = child, tail
        if hasattr(router := getattr(module, "router", None), "_compute_routing"):
            self._found[id(router), bool(_DOWN.search(rest))].append(name)
        elif "." not in rest:
            self._found[module].append(name)


def _tensor_names(config: Any) -> list[str]:
    """From the files that the engine was loaded from. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from safetensors import SafetensorError, safe_open

    model, cache = config.model_config, config.load_config.download_dir
    for name in _FILES:
        try:
            path: Any = Path(model.model, name)
            if not path.parent.is_dir():
                path = try_to_load_from_cache(model.model, name, cache, model.revision)
            if not isinstance(path, str | Path):
                continue
            if name.endswith(".json"):
                return list(json.loads(Path(path).read_bytes())["weight_map"])
            with safe_open(path, "pt") as file:
                return list(file.keys())
        except (OSError, ValueError, KeyError, SafetensorError):
            continue
    return []
