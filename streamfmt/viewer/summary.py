"""A page's table of columns: what the index says of each, and what the samples on the page show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from streamfmt.datasets.mixture import Mixture
from streamfmt.format.rows import Key
from streamfmt.format.types import MISSING
from streamfmt.options import format_size
from streamfmt.reading import StoredTable, Table
from streamfmt.viewer.markup import Markup, Preview, tag
from streamfmt.viewer.samples import Card

_MOST_CLASSES = 5


def column_table(mixture: Mixture, cards: Sequence[Card]) -> Markup:
    """Return a table with a row for each column."""
    tables = [] if mixture.transformed else mixture.tables
    keys = [
        *(key for table in tables for key in table.schema.keys),
        *(key for card in cards for key in card.previews),
    ]
    rows = [["Column", "Stored as", "Stored size", "In the samples shown"]]
    for key in dict.fromkeys(keys):
        having = [table for table in tables if key in table.schema.columns]
        shown = [card.previews[key] for card in cards if key in card.previews]
        name = "(the sample)" if key is None else str(key)[:100]
        rows.append([name, _types(having, key), _size(having, key), _summarise_previews(shown, len(cards))])
    filled = [place for place in range(len(rows[0])) if any(row[place] for row in rows[1:])]
    lines = (
        tag("tr", *(tag("td" if number else "th", row[place]) for place in filled))
        for number, row in enumerate(rows)
    )
    return tag("table", *lines)


def _types(tables: Sequence[Table], key: Key) -> str:
    labels = []
    for table in tables:
        if (fixed := table.schema.columns[key]) is not None:
            labels.append(f"{fixed.label} {list(fixed.shape)}" if fixed.shape else fixed.label)
        else:
            labels += [kind.label for kind in table.value_types(key) if kind != MISSING]
    return ", ".join(dict.fromkeys(labels))


def _size(tables: Sequence[Table], key: Key) -> str:
    """Return a column's size in all of the stored data, and how often it is missing, if an index has that."""
    roots = {table.fingerprint: table.root for table in tables if isinstance(table, StoredTable)}
    if not roots or not all(isinstance(table, StoredTable) for table in tables):
        return ""
    size = format_size(sum(root.columns[key].stored_bytes for root in roots.values()))
    missing = sum(root.samples - root.columns[key].count for root in roots.values())
    return f"{size}, missing in {missing:,}" if missing else size


def _summarise_previews(shown: Sequence[Preview], count: int) -> str:
    kinds = Counter(preview.kind for preview in shown) + Counter(missing=count - len(shown))
    facts = list(kinds) if len(kinds) == 1 else [_counted(kinds)]
    facts.append(_counted(Counter(preview.label for preview in shown if preview.label is not None)))
    measures: dict[str, list[float]] = {}
    for preview in shown:
        for name, number in (preview.measures or {}).items():
            measures.setdefault(name, []).append(number)
    for name, numbers in measures.items():
        ends = dict.fromkeys(
            f"{end:,}" if isinstance(end, int) else f"{end:.4g}" for end in (min(numbers), max(numbers))
        )
        facts.append(f"{name} {' to '.join(ends)}".strip())
    return " · ".join(filter(None, facts))


def _counted(counts: Counter[str]) -> str:
    words = [f"{name} ({count})" for name, count in counts.most_common(_MOST_CLASSES)]
    rest = len(counts) - len(words)
    return ", ".join([*words, f"and {rest} more"] if rest else words)
