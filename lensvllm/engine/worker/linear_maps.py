"""Taking directions of logits back through the head, norms and projections, in a worker.

Kernels pack, quantize or drop their weights. So each map is read off the module's own outputs.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.discovery.structure import as_items, class_names, is_norm
from lensvllm.engine.monkeypatch import patch
from lensvllm.engine.worker.expert_math import ExpertMath
from lensvllm.engine.worker.unembed import outside_a_step

Arrays = dict[str, np.ndarray]

_VALUES_AT_ONCE = 1 << 24
_LARGE = 64.0
"""Beside this, a norm's epsilon is nothing."""


class LinearMaps:
    """Each method gives ``None`` in a worker that lacks the module. All workers must be asked."""

    def __init__(self, model: DiscoveredModel, worker: Any) -> None:
        self._model, self._modules = model, model.structure.modules
        self._config, self._device = worker.vllm_config.model_config, worker.model_runner.device

    def perform(self, method: str, arguments: dict[str, Any]) -> Arrays | None:
        methods: Any = {"head": self.head, "norm": self.norm}
        methods |= {"projection": self.projection, "experts": self.experts}
        with outside_a_step():
            return methods[method](**arguments)  # type: ignore[no-any-return]

    def head(self, streams: np.ndarray, tokens: np.ndarray) -> Arrays | None:
        """Before any soft cap: the tokens' ``weights`` and ``bias``, and streams' ``logits``."""
        model, hidden = self._model, self._model.structure.hidden
        if model.final_norm is None:
            return None
        heads = [one for one in self._modules.values() if "LogitsProcessor" in class_names(one)]
        columns, size = torch.from_numpy(tokens).to(self._device), self._config.get_vocab_size()

        def logits(rows: Tensor) -> Tensor:
            # Only the first rank is sure to get them.
            found = model.structure.model.compute_logits(rows)
            return rows.new_zeros(len(rows), len(columns)) if found is None else found[:, columns]

        cap = max((getattr(head, "soft_cap", None) or 0.0 for head in heads), default=0.0)
        with ExitStack() as undo:
            for head in heads:
                patch(undo, head, "soft_cap", None)
            bias = logits(self._given(np.zeros((1, hidden), np.float32))).float()
            weights = (self._matrix(logits, hidden, size, _LARGE) - bias) / _LARGE
            pieces = self._given(streams).split(max(_VALUES_AT_ONCE // size, 1))
            own = torch.cat([logits(as_items(model.final_norm(one))[0]) for one in pieces])
        return _arrays(weights=weights.T, bias=bias[0], logits=own, soft_cap=torch.tensor([cap]))

    def norm(self, name: str, rows: np.ndarray) -> Arrays | None:
        """Its ``gain`` and ``bias``, what it makes of ``ones``, and the rows' ``outputs``."""
        if (module := self._modules.get(name)) is None or not is_norm(module):
            return None
        signs = np.resize(np.array([1, -1], np.float32), rows.shape[1])
        given = np.vstack([0 * signs, _LARGE * signs, _LARGE * abs(signs), rows])
        made = as_items(module(self._given(given)))[0].float()
        gain = (made[1] - made[0]) * torch.from_numpy(signs).to(self._device)
        return _arrays(gain=gain, bias=made[0], ones=made[2] - made[0], outputs=made[3:])

    def projection(self, name: str, directions: np.ndarray) -> Arrays | None:
        """Along each direction: what each of this rank's ``inputs`` gives, and the ``bias``."""
        module: Any = self._modules.get(name)
        if module is None or not hasattr(module, "quant_method"):
            return None
        along = torch.from_numpy(directions).to(self._device).T
        width = getattr(module, "input_size_per_partition", module.input_size)

        def project(rows: Tensor) -> Tensor:
            return module.quant_method.apply(module, rows, None).float() @ along  # type: ignore[no-any-return]

        bias = 0 * along[0] if module.bias is None else module.bias.float() @ along
        return _arrays(inputs=self._matrix(project, width, len(along)).T, bias=bias)

    def experts(
        self, layer: int, inputs: np.ndarray, ids: np.ndarray, directions: np.ndarray
    ) -> Arrays | None:
        """(row, slot): this rank's share of each chosen expert's output, along a direction."""
        if layer not in self._model.structure.experts:
            return None
        math = ExpertMath(self._model.structure.experts[layer][0])
        outputs = math.outputs(self._given(inputs), torch.from_numpy(ids).to(self._device))
        along = torch.from_numpy(directions).to(self._device)
        return _arrays(outputs=torch.einsum("rsh,rh->rs", outputs.float(), along))

    def _matrix(
        self, function: Callable[[Tensor], Tensor], width: int, outputs: int, length: float = 1.0
    ) -> Tensor:
        """What a function makes of each channel alone."""
        step, parts = max(_VALUES_AT_ONCE // max(width, outputs), 1), []
        for start in range(0, width, step):
            count = min(step, width - start)
            rows = torch.zeros(count, width, dtype=self._config.dtype, device=self._device)
            rows.diagonal(start).fill_(length)
            parts.append(function(rows).float())
        return torch.cat(parts)

    def _given(self, rows: np.ndarray) -> Tensor:
        return torch.tensor(rows).to(self._device, self._config.dtype)


def _arrays(**tensors: Tensor) -> Arrays:
    return {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}
