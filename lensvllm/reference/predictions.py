"""What a Transformers model predicts, at its end and from each layer's stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Predictions:
    model: Any
    wanted: list[str]
    candidates: int
    logit_tokens: list[int]

    def sites(
        self, logits: Any, last_layer: Any, streams: np.ndarray, ids: np.ndarray
    ) -> dict[str, np.ndarray]:
        """From the model's own (token, vocabulary) logits, and (token, layer, hidden) streams."""
        if not self.wanted:
            return {}
        last = self._summary(logits, ids)
        found = {
            "top_token_ids": last["lens_token_ids"],
            "top_logprobs": last["top_logprobs"],
            "logits": last["lens_logits"],
        }
        if any(site.startswith("lens_") for site in self.wanted):
            by_layer = streams.swapaxes(0, 1)
            lens = [self._summary(self._logits(last_layer, one), ids) for one in by_layer]
            found = {name: np.stack([one[name] for one in lens], 1) for name in last} | found
        return {site: found[site] for site in self.wanted}

    def _logits(self, last_layer: Any, stream: np.ndarray) -> Any:
        """Put the stream in the place of the last layer's output, and let the model finish.

        So whatever it does around its head, such as a scale or a soft cap, is its own code.
        """
        import torch

        rows = torch.tensor(stream[None]).to(self.model.device, self.model.dtype)

        def swap(_: Any, __: Any, output: Any) -> Any:
            return rows if isinstance(output, torch.Tensor) else (rows, *output[1:])

        token = torch.zeros((1, 1), dtype=torch.long, device=self.model.device)
        with last_layer.register_forward_hook(swap), torch.no_grad():
            return self.model(input_ids=token, use_cache=False).logits.reshape(len(stream), -1)

    def _summary(self, given: Any, ids: np.ndarray) -> dict[str, np.ndarray]:
        logits = given.double().cpu().numpy()
        shifted = logits - logits.max(1, keepdims=True)
        logprobs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        best = np.argsort(-logits, 1, kind="stable")[:, : self.candidates]
        top = np.take_along_axis(logprobs, best, 1)
        own = np.take_along_axis(logprobs[:-1], ids[1:, None], 1)
        floats = {
            "top_logprobs": top,
            "lens_probs": np.exp(top),
            "lens_entropy": -(np.exp(logprobs) * logprobs).sum(1),
            "lens_logprob": np.append(own, np.nan),
            "lens_logits": logits[:, self.logit_tokens],
        }
        ranks = np.append((logprobs[:-1] > own).sum(1), -1)
        whole = {"lens_token_ids": best.astype(np.int32), "lens_rank": ranks.astype(np.int32)}
        return whole | {name: values.astype(np.float32) for name, values in floats.items()}
