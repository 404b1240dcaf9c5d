"""Permutations, lanes, mixtures and steps: integers in, integers out."""
