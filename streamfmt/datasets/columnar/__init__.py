"""Whole columns of a view: their values, lengths and groups, and columns zipped side by side."""
