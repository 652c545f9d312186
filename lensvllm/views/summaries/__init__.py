"""The reprs of results."""
