"""Functions from a snapshot to a plotly figure. ``accessor.Plots`` lists them."""
