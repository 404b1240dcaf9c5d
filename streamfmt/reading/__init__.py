"""Reads stored rows in three steps: plan, fetch and gather. Other packages import only these names."""

from streamfmt.order.permutation import ranges
from streamfmt.reading.blocks import MemoryBudget
from streamfmt.reading.column import Column
from streamfmt.reading.forecast import Forecast, OpenBlocks
from streamfmt.reading.plan import MANY_RANGES, BlockRequest, DownloadBytes, by_block
from streamfmt.reading.remote import MEMORY_BYTES
from streamfmt.reading.samples import Samples, Schema, check_columns
from streamfmt.reading.stored import StoredTable, value_lengths
from streamfmt.reading.summary import summarise_dataset
from streamfmt.reading.table import Fetched, Table
from streamfmt.reading.value_files import holds_large_values, open_gathered
from streamfmt.reading.verification import verify

__all__ = [
    "MANY_RANGES",
    "MEMORY_BYTES",
    "BlockRequest",
    "Column",
    "DownloadBytes",
    "Fetched",
    "Forecast",
    "MemoryBudget",
    "OpenBlocks",
    "Samples",
    "Schema",
    "StoredTable",
    "Table",
    "by_block",
    "check_columns",
    "holds_large_values",
    "open_gathered",
    "ranges",
    "summarise_dataset",
    "value_lengths",
    "verify",
]
