"""Datasets out to other formats: JSON Lines and Parquet."""
