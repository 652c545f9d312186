"""Functions from a snapshot to a plotly figure. ``views.plots.Plots`` lists them."""
