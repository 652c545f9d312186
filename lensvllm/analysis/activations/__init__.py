"""Measures of the residual stream and the other activation sites."""
