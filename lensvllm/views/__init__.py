"""Figures, the explorer, reprs and the report. Only this package imports plotly and anywidget."""
