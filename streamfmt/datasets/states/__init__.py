"""Reads a loader's saved state, and finds how a dataset or a mixture goes on from it."""
