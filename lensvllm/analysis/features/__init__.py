"""Measures of sparse features, and computing features from a stored site."""
