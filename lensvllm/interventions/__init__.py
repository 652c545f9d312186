"""Turning the user's interventions into edits for workers, and following what came of them."""
