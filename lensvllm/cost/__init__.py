"""FLOPs and bytes moved, from a config."""
