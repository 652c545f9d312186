"""Pure functions from a snapshot to labelled arrays, and selection."""
