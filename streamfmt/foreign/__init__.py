"""Parquet, MDS, litdata and Megatron data as tables, read where it lies."""

from streamfmt.foreign.opening import FORMATS, open_table

__all__ = ["FORMATS", "open_table"]
