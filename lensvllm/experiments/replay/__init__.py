"""Running a trace's tokens through another model."""
