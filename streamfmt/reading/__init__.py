"""Reads stored rows in three steps: plan, fetch and gather. Other packages import only these names."""

from streamfmt.order.permutation import ranges
from streamfmt.reading.column import Column
from streamfmt.reading.forecast import Forecast, OpenBlocks
from streamfmt.reading.plan import MANY_RANGES, DownloadBytes
from streamfmt.reading.remote import MEMORY_BYTES
from streamfmt.reading.samples import Samples, Schema, check_columns
from streamfmt.reading.stored import StoredTable
from streamfmt.reading.summary import summarise_dataset
from streamfmt.reading.table import Fetched, Table
from streamfmt.reading.value_files import holds_large_values, open_gathered
from streamfmt.reading.verification import verify

__all__ = [
    "MANY_RANGES",
    "MEMORY_BYTES",
    "Column",
    "DownloadBytes",
    "Fetched",
    "Forecast",
    "OpenBlocks",
    "Samples",
    "Schema",
    "StoredTable",
    "Table",
    "check_columns",
    "holds_large_values",
    "open_gathered",
    "ranges",
    "summarise_dataset",
    "verify",
]
