"""A worker's side of interventions."""
