"""Measures of MoE routing."""
