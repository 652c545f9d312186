"""The explorer: linked panels in a notebook."""
