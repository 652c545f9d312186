"""Whole jobs built on recording."""
