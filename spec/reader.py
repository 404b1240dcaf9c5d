"""A reader of local datasets, written from format.md alone: `python spec/reader.py FOLDER [VERSION]`.

It prints each sample in the notation of README.md. It checks every checksum and the fingerprint, but no
limit, so it is for learning the format and for testing writers, not for files that you do not trust.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import xxhash
import zstandard

P, B = 2**127 - 1, 0x5851F42D4C957F2D14057B7EF767814F


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def read_root(path: Path) -> dict[str, Any]:
    """Section 2."""
    data = path.read_bytes()
    root: dict[str, Any] = json.loads(data)
    require(root["format_version"] == 1 and not root["required_features"], f"{path} needs a newer reader")
    require(
        data[:49].decode() == f'{{"checksum": "{xxhash.xxh3_128_hexdigest(data[49:])}",\n',
        f"{path} is damaged",
    )
    return root


def find_root(folder: Path, version: int | None = None) -> dict[str, Any]:
    """Section 8."""
    if version is not None:
        return read_root(folder / f"versions/{version:08d}.json")
    copy = folder / "index.json"
    root = read_root(
        copy if copy.exists() else max(folder.glob("versions/*.json"), key=lambda p: int(p.stem))
    )
    while (later := folder / f"versions/{root['version'] + 1:08d}.json").exists():
        root = read_root(later)
    return root


def read_file(folder: Path, kind: str, name: str) -> bytes:
    """Section 1."""
    require(re.fullmatch("[0-9a-f]{32}", name), f"{name} is no hash")
    data = (folder / kind / name).read_bytes()
    require(xxhash.xxh3_128_hexdigest(data) == name, f"{kind}/{name} is damaged")
    return data


def read_samples(folder: Path, version: int | None = None) -> Iterator[Any]:
    """Sections 3, 5 and 7."""
    root = find_root(folder, version)
    table = io.BytesIO(read_file(folder, "tables", root["table"]))
    blocks = struct.iter_unpack("<IIIIQ", table.read(24 * root["blocks"]))
    dictionaries = {name: read_file(folder, "dictionaries", name) for name in root["dictionaries"]}
    fingerprint = 0
    for name, count in struct.iter_unpack("<16sI", table.read(20 * root["chunks"])):
        chunk = io.BytesIO(read_file(folder, "chunks", name.hex()))
        for rows, size, header_size, checksum, header_checksum in itertools.islice(blocks, count):
            block = chunk.read(size)
            require(xxh32(block) == checksum, "a block is damaged")
            require(xxhash.xxh3_64_intdigest(block[:header_size]) == header_checksum, "a header is damaged")
            cells: list[dict[Any, Any]] = [{} for _ in range(rows)]
            hashed = []
            for key, types, tags, lengths, stream in read_segments(block, header_size, rows, dictionaries):
                values = io.BytesIO(stream)
                for row, tag, length in zip(cells, tags, lengths):
                    if types[tag][0] != "missing":
                        row[key] = decode(types[tag], values.read(length))
                head = msgpack.packb([key, types], unicode_errors="surrogatepass")
                hashed.append(head + struct.pack(f"<{2 * rows}I", *tags, *lengths) + stream)
            block_hash = xxhash.xxh3_128_intdigest(struct.pack("<I", rows) + b"".join(sorted(hashed)))
            fingerprint = (fingerprint * B + block_hash) % P
            for row in cells:
                if 0 in row:
                    yield {"tuple": [row[place] for place in range(len(row))]}
                else:
                    yield row.get(None, {"dict": row})
    require(fingerprint == int(root["fingerprint"], 16), "the fingerprint is wrong")


def read_segments(block: bytes, header_size: int, rows: int, dictionaries: dict[str, bytes]) -> Iterator[Any]:
    """Section 4."""
    header, body = block[4:header_size], io.BytesIO(block[header_size:])
    for entry in unpack(decompress(header, None) if any(block[:4]) else header):
        key, types, tags, lengths, coding, raw_sizes, stored_sizes, checksums = entry[:8]
        count = len(checksums) // 4
        raw = numbers(lengths if raw_sizes is None else raw_sizes, count)
        require(raw_sizes is None or all(raw), "a frame is empty")
        stored = raw if coding is None else numbers(stored_sizes, count)
        frames = [body.read(size) for size in stored]
        require(list(map(xxh32, frames)) == numbers(checksums, count), "a frame is damaged")
        if coding is not None:
            frames = [decompress(frame, dictionaries[coding] if coding else None) for frame in frames]
        require(list(map(len, frames)) == raw, "a frame has the wrong size")
        yield key, types, numbers(tags, rows), numbers(lengths, rows), b"".join(frames)
    require(not body.read(), "the frames do not cover the block")


def xxh32(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) % 2**32


def numbers(stored: int | bytes, count: int) -> list[int]:
    if isinstance(stored, int):
        return [stored] * count
    return list(struct.unpack(f"<{count}{' BH I'[len(stored) // count]}", stored)) if count else []


def decompress(frame: bytes, dictionary: bytes | None) -> bytes:
    context = zstandard.ZstdDecompressor(zstandard.ZstdCompressionDict(dictionary) if dictionary else None)
    return context.decompress(b"\x28\xb5\x2f\xfd" + frame) if frame else b""


class Pairs(tuple[Any, ...]):
    """A MessagePack map's keys and values, in order."""


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(
        data, strict_map_key=False, unicode_errors="surrogatepass", object_pairs_hook=Pairs
    )


def decode(value_type: list[Any], data: bytes) -> Any:
    """Section 6."""
    kind, name, shape = value_type
    match kind:
        case "none":
            return None
        case "bool":
            return data == b"\x01"
        case "int" | "bigint":
            return nested(int.from_bytes(data, "little", signed=True))
        case "float":
            return nested(*struct.unpack("<d", data))
        case "complex":
            return {kind: list(map(nested, struct.unpack("<dd", data)))}
        case "str":
            return data.decode("utf-8", "surrogatepass")
        case "bytes" | "bytearray" | "uuid" | "image":
            return {kind: data.hex()}
        case "ints":
            return [number for (number,) in struct.iter_unpack("<i", data)]
        case "list" | "dict":
            return nested(unpack(data))
        case "tuple" | "pixels" | "time" | "datetime":
            return {kind: nested(unpack(data))}
        case "array" | "scalar" | "tensor":
            if shape[:1] == [None]:
                shape = [len(data) // (element_bytes(kind, name) * math.prod(shape[1:])), *shape[1:]]
            return {kind: [name, shape, data.hex()]}
        case "date" | "decimal":
            return {kind: data.decode("ascii")}
        case "timedelta":
            return {kind: list(struct.unpack("<iii", data))}
        case "codec":
            return {kind: [name, *nested(unpack(data))]}
    raise ValueError(f"the kind {kind!r} is unknown")


def element_bytes(kind: str, name: str) -> int:
    number = int(re.findall("[0-9]+", name)[0]) if name != "bool" else 8
    return number // 8 if kind == "tensor" else number * (4 if name[1] == "U" else 1)


def nested(value: Any) -> Any:
    if isinstance(value, msgpack.ExtType):
        require(value.code == 0, "an extension is unknown")
        end = 2 + int.from_bytes(value.data[:2], "little")
        return decode(unpack(value.data[2:end]), value.data[end:])
    if isinstance(value, Pairs):
        if all(isinstance(key, str) for key, _ in value):
            return {"dict": {key: nested(item) for key, item in value}}
        return {"pairs": [[nested(key), nested(item)] for key, item in value]}
    if isinstance(value, list):
        return list(map(nested, value))
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, float):
        return {"float": repr(value)}
    return {"int": str(value)} if isinstance(value, int) and abs(value) >= 2**53 else value


if __name__ == "__main__":
    for sample in read_samples(Path(sys.argv[1]), *map(int, sys.argv[2:])):
        print(json.dumps(sample))
