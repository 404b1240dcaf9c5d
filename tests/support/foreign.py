"""Writes other formats by their published layouts, for tests that need more than the kept files."""

import hashlib
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from PIL import Image

from tests.support.raw_input import put

FORMATS = ("parquet", "mds", "mds-zstd", "litdata", "megatron")


def document(number, longest=40):
    """Return tokens of varying length, of which the first is the document's number."""
    tokens = np.random.default_rng(number).integers(0, 1 << 31, 1 + number * 7 % longest, np.int32)
    tokens[0] = number
    return tokens


def write(kind, folder, documents, rows):
    """Write samples {"tokens": document} with `rows` to a shard. All but Megatron's have "id" and "text"."""
    shards = [documents[first : first + rows] for first in range(0, len(documents), rows)]
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "megatron":
        write_megatron(folder, shards)
    elif kind == "parquet":
        for number, shard in enumerate(shards):
            ids = [int(tokens[0]) for tokens in shard]
            table = pa.table({"id": ids, "text": [f"é{n}" for n in ids], "tokens": shard})
            pq.write_table(table, folder / f"part-{number:05}.parquet", use_dictionary=False)
    else:
        leaves = [
            [(struct.pack("<q", own[0]), f"é{own[0]}".encode(), own) for own in shard] for shard in shards
        ]
        write_litdata(folder, leaves) if kind == "litdata" else write_mds(folder, leaves, kind == "mds-zstd")
    return folder


def write_megatron(folder, shards):
    for number, shard in enumerate(shards):
        lengths = np.array(list(map(len, shard)), "<i4")
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(shard), len(shard) + 1)
        tables = lengths, (lengths.cumsum(dtype="<i8") - lengths) * 4, np.arange(len(shard) + 1, dtype="<i8")
        put(folder / f"part-{number:05}.idx", header + b"".join(table.tobytes() for table in tables))
        put(folder / f"part-{number:05}.bin", np.concatenate(shard).tobytes())


def write_mds(folder, shards, compressed):
    """A compressed shard also has a hash."""
    config = {
        "column_encodings": ["int", "str", "ndarray:int32"],
        "column_names": ["id", "text", "tokens"],
        "column_sizes": [8, None, None],
        "format": "mds",
    }
    entries = []
    for number, shard in enumerate(shards):
        # An array starts with its rank and the width of its sides, and then the sides.
        rows = [
            (key, text, struct.pack("<BI", 1 << 2 | 2, len(own)) + own.tobytes()) for key, text, own in shard
        ]
        items = [struct.pack("<II", len(text), len(own)) + key + text + own for key, text, own in rows]
        data, name = _with_offsets(items, json.dumps(config).encode()), f"part-{number:05}.mds"
        entry = {"raw_data": {"basename": name, "bytes": len(data), "hashes": {}}, "zip_data": None}
        if compressed:
            data, name = zstandard.compress(data), f"{name}.zstd"
            hashes = {"sha1": hashlib.sha1(data).hexdigest()}
            entry["zip_data"] = {"basename": name, "bytes": len(data), "hashes": hashes}
        put(folder / name, data)
        entries.append({**config, **entry, "samples": len(items)})
    put(folder / "index.json", json.dumps({"shards": entries, "version": 2}))


def write_litdata(folder, shards):
    chunks = []
    for number, shard in enumerate(shards):
        rows = [(key, text, own.tobytes()) for key, text, own in shard]
        data = _with_offsets([struct.pack("<3I", *map(len, row)) + b"".join(row) for row in rows])
        name = put(folder / f"part-{number:05}.bin", data).name
        chunks.append({"chunk_bytes": len(data), "chunk_size": len(rows), "dim": None, "filename": name})
    leaf = {"type": None, "context": None, "children_spec": []}
    tree = {"type": "builtins.dict", "context": '["id", "text", "tokens"]', "children_spec": [leaf] * 3}
    config = {"data_format": ["int", "str", "no_header_numpy:2"], "data_spec": json.dumps([1, tree])}
    put(folder / "index.json", json.dumps({"chunks": chunks, "config": config}))


def _with_offsets(items, header=b""):
    offsets = np.cumsum([4 * (len(items) + 2) + len(header), *map(len, items)], dtype="<u4")
    return struct.pack("<I", len(items)) + offsets.tobytes() + header + b"".join(items)


def shard_files(folder):
    return sorted(path for path in folder.glob("part-*") if path.suffix != ".idx")


def upload(folder, server):
    """Copy a folder to a fresh place on the S3 server, and return that."""
    place, client = server.place(), server.client()
    bucket, prefix = place.url.removeprefix("s3://").split("/")
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
    return place


def plain(value):
    """Return a value that equals another only if their types, dtypes and shapes do too."""
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return (
        (str(value.dtype), tuple(value.shape), repr(value.tolist()))
        if hasattr(value, "dtype")
        else repr(value)
    )


def first_tokens(samples):
    return [int(sample["tokens"][0]) for sample in samples]
