"""Datasets, their views and mixtures, and the reading behind them."""
