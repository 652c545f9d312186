"""Figures, widgets and reports. Each takes a ``Snapshot``; plotly and ipywidgets stay in here."""
