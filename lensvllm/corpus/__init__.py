"""``collect`` and prompt files."""
