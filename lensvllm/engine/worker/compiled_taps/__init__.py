"""Taps that are part of the compiled model and of its CUDA graphs."""
