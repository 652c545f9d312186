"""A worker's side of ``activation_ranges``."""
