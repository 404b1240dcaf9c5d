"""Measurements of streamfmt. `python -m benchmarks --help` compares it with other loaders."""
