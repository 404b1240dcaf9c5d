"""Loaders that only `benchmarks.in_place` runs, each with the functions of a module of `libraries`."""
