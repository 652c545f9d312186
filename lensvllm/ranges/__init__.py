"""Activation ranges: their block and their result."""
