"""The reprs of results. Nothing in here imports a plotting library."""
