"""Activation patching, over layers and positions or heads."""
