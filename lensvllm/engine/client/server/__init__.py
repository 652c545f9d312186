"""The client of a server, which needs neither vLLM nor torch."""
