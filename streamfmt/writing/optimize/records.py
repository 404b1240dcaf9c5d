"""The files of a journal, which hold the results of some inputs. They are checksummed, and hold no pickle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from streamfmt.errors import CorruptDataError, NotFoundError
from streamfmt.format.frames import content_name
from streamfmt.format.index import pack_index, parse_root, parse_table
from streamfmt.storage.store import Store
from streamfmt.writing.optimize.parts import ENTRY, InputFailure, PackedPart, StoredSpan

_CHECKSUM_BYTES = 32


def write_record(store: Store, name: str, spans: Sequence[StoredSpan | PackedPart]) -> None:
    """Store a record. Each part holds its rows as bytes."""
    body = msgpack.packb(list(map(_to_fields, spans)), unicode_errors="surrogatepass")
    store.write(name, content_name(body).encode() + body)


def read_record(store: Store, name: str) -> list[StoredSpan | PackedPart]:
    """Return what a record holds. A damaged one holds nothing: its work is done again."""
    try:
        body = store.read(name, check=_check)[_CHECKSUM_BYTES:]
        return list(map(_from_fields, msgpack.unpackb(body, unicode_errors="surrogatepass")))
    except (NotFoundError, ValueError, TypeError, LookupError):
        return []


def _check(data: bytes) -> None:
    if content_name(memoryview(data)[_CHECKSUM_BYTES:]).encode() != data[:_CHECKSUM_BYTES]:
        raise CorruptDataError("checksum mismatch")


def _to_fields(span: StoredSpan | PackedPart) -> dict[str, Any]:
    fields: dict[str, Any] = {"inputs": [span.start, span.stop, span.digest], "faults": span.failures}
    if isinstance(span, PackedPart):
        return {**fields, "entries": span.entries.tobytes(), "rows": span.payload}
    root, table = pack_index(span.contents, 1, {}, "", "")
    return {**fields, "root": root, "table": table, "codings": list(span.codings.items())}


def _from_fields(fields: dict[str, Any]) -> StoredSpan | PackedPart:
    start, stop, digest = fields["inputs"]
    failures = [InputFailure(*failure) for failure in fields["faults"]]
    if "rows" in fields:
        entries = np.frombuffer(fields["entries"], ENTRY)
        return PackedPart(start, stop, digest, failures, entries, fields["rows"], int(entries["rows"].sum()))
    contents = parse_table(parse_root(fields["root"]), fields["table"])
    return StoredSpan(start, stop, digest, failures, contents, dict(fields["codings"]))
