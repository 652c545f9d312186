"""The same sites from a Transformers model, as an independent reference for a trace."""

from lensvllm.reference.loading import load_model
from lensvllm.reference.sites import reference_sites

__all__ = ["load_model", "reference_sites"]
