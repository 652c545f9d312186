"""Everything that knows vLLM. Nothing is imported here: every vLLM process loads this package."""
