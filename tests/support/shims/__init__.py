"""Mends for the CPU build of vLLM. They are for tests and never belong in the package."""
