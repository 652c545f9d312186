"""Selecting, grouping, labelling and reading a trace's rows."""
