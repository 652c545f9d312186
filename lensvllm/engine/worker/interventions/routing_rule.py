"""A layer's routing rule on the device, for rows that vLLM's router cannot be made to route."""

from __future__ import annotations

import torch

from lensvllm.plan.routing import MASKED, UNKNOWN, RoutingRule

_SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def must_choose_again(rule: RoutingRule, sees_logits: bool) -> bool:
    """A correction bias can lift a masked expert, and some routers never see the logits."""
    lifts = rule.bias is not None and not rule.recomputed
    return rule.scoring != UNKNOWN and (lifts or not sees_logits)


class TorchRule:
    """The same arithmetic as ``RoutingRule``."""

    def __init__(self, rule: RoutingRule, device: torch.device) -> None:
        self._rule, self._scores = rule, _SCORES[rule.scoring]
        self._bias = torch.tensor(rule.bias or 0.0, device=device)

    def set_bias(self, bias: tuple[float, ...] | None) -> None:
        """In place, since a CUDA graph may read it."""
        self._bias.copy_(torch.tensor(bias or 0.0))

    def choose_again(
        self,
        logits: torch.Tensor,
        changed: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        scale: float,
        sees_logits: bool,
    ) -> None:
        """Put right the choice of ``changed`` rows, for a router that ``must_choose_again``."""
        if sees_logits:
            changed = changed & RoutingRule.is_masked(logits).any(-1, keepdim=True)
        chosen = self.choose(logits)
        ids.copy_(torch.where(changed, chosen, ids))
        weights.copy_(torch.where(changed, self.weights(logits, chosen) / scale, weights))

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        rule = self._rule
        ranking = torch.where(rule.is_masked(logits), MASKED, self._scores(logits) + self._bias)
        if rule.top_groups < rule.groups:
            grouped = ranking.unflatten(-1, (rule.groups, -1))
            rating = grouped.topk(1 if rule.bias is None else 2).values.sum(-1)
            best = torch.zeros_like(rating).scatter_(-1, rating.topk(rule.top_groups).indices, 1)
            ranking = grouped.masked_fill(best[..., None] == 0, -torch.inf).flatten(-2)
        return ranking.topk(rule.top_k).indices

    def weights(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        rule = self._rule
        if rule.renormalize and rule.scoring == "softmax":
            # Forced experts may be so unlikely that their shares of the whole would all be 0.
            return logits.gather(-1, ids).softmax(-1) * rule.scale
        weights = self._scores(logits).gather(-1, ids)
        if rule.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * rule.scale
